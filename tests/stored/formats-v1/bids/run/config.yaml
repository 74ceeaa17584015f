format_version: 1
name: bids
runs_dir: /tmp/v1/bids/runs
run_dir: /tmp/v1/bids/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.bids
  type: BIDSDataLoader
  args:
    data_dir: /tmp/v1/bids/data
    references: null
    window: 8
    foreground: 0.5
    labelled_only: true
    orientation: null
    voxel_size: null
    split_by: subject
    inputs:
    - T1w
    target: dseg
    where: null
    transforms:
    - module: datasets.bids
      type: NormaliseIntensity
      args:
        fields:
        - T1w
    augment: []
    repeats: 1
    length: null
    variable_length: resample
    on_error: raise
    validation_split: 1
    test_split: 0
    split_seed: 0
    folds: null
    fold: null
    batch_size: 2
    shuffle: true
    shuffle_block: null
    num_workers: 0
    start_method: null
    cache: true
    cache_gb: 20.0
model:
  module: datasets.bids
  type: UNet
  args:
    channels:
    - 2
    - 2
    num_res_units: 0
    norm: null
    dropout: 0.0
task:
  module: datasets.bids
  type: Segmentation
  args:
    window: 8
    overlap: 0.25
    windows_at_once: 4
    cross_entropy: 1.0
scaling:
  default: standard
optimizer:
  module: torch.optim
  type: AdamW
  args:
    lr: 0.005
    weight_decay: 0.01
    fused: true
lr_scheduler:
  module: torch.optim.lr_scheduler
  type: OneCycleLR
  args:
    max_lr: 0.005
  interval: step
logger: null
trainer:
  epochs: 3
  accelerator: auto
  devices: 1
  threads: 1
  precision: 32-true
  deterministic: true
  compile: false
  resident_gb: 1.0
  monitor: dice
  early_stopping: null
  min_delta: 0.0
  gradient_clip: null
  accumulate: 1
  checkpoint_every_steps: 1
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 99
