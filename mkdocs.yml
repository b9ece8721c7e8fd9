site_name: dwindle
site_dir: build/site
strict: true
use_directory_urls: false # So that the pages open from the disk.
theme: readthedocs
hooks: [docs/site_files.py]
validation:
  links:
    anchors: warn
    unrecognized_links: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - Guides:
      - docs/optimizers.md
      - docs/tuning.md
      - docs/from-torch.md
      - docs/precision.md
      - docs/embeddings.md
      - docs/muon.md
      - docs/hosts.md
      - docs/distributed.md
      - docs/gpu.md
      - docs/jax.md
      - docs/tools.md
      - docs/l2-is-not-decay.md
      - docs/study.md
  - docs/reference.md
  - docs/speed.md
  - docs/paper.md
  - CHANGELOG.md
  - CONTRIBUTING.md
