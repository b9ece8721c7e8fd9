# In the program: optimizer = hydra.utils.instantiate(config.optimizer)(model.parameters())
optimizer:
  _target_: dwindle.AdamW
  _partial_: true
  lr: 3.0e-3
  betas: [0.9, 0.95]
  timescale: 2000
  moments: compact
  schedule:
    _target_: dwindle.cosine
    steps: 1000
    warmup: 10
