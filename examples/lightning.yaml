# For any LightningCLI program: python train.py fit --config lightning.yaml
optimizer:
  class_path: dwindle.AdamW
  init_args:
    lr: 3.0e-3
    betas: [0.9, 0.95]
    timescale: 2000
    moments: compact
    schedule:
      class_path: dwindle.cosine
      init_args: {steps: 1000, warmup: 10}
trainer:
  callbacks:
    - class_path: dwindle.hosts.lightning.LearningRateMonitor
