"""A hook of MkDocs. It lays the site out as the repository, so that the same links work in both."""

from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
PATTERNS = (
    "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "docs/figures/*.*", "examples/*.*",
    "benchmarks/*.py", "benchmarks/results/**/*.csv", "src/**/*.py", "src/**/*.toml",
)  # fmt: skip


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])
