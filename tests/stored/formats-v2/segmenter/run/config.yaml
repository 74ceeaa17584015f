format_version: 1
name: bids
runs_dir: /tmp/v2/segmenter/runs
run_dir: /tmp/v2/segmenter/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.bids
  type: BIDSDataLoader
  args:
    data_dir: /tmp/v2/segmenter/data
    references: null
    window: 8
    foreground: 0.5
    mirror: []
    rotation:
    - 15
    - 15
    - 15
    scaling: 0.15
    warped: 0.3
    labelled_only: true
    orientation: RAS
    voxel_size:
    - 9
    - 9
    - 9
    resample: true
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
    augment:
    - module: datasets.bids
      type: RandomIntensity
      args:
        fields:
        - T1w
    repeats: 1
    length: null
    variable_length: resample
    on_error: raise
    validation_split: null
    test_split: 0
    split_seed: 0
    split_in_order: null
    stratify: null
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
  module: trainrig.models
  type: ResidualUNet
  args:
    channels:
    - 2
    - 4
    strides:
    - - 2
      - 2
      - 2
    kernels:
    - - 3
      - 3
      - 3
    - - 3
      - 3
      - 3
task:
  module: datasets.bids
  type: Segmentation
  args:
    window: 8
    overlap: 0.25
    windows_at_once: 4
    cross_entropy: 1.0
    mirror: []
    one_piece: []
scaling:
  default: standard
optimizer:
  module: torch.optim
  type: AdamW
  args:
    lr: 0.004
    weight_decay: 0.05
    fused: true
  groups: []
lr_scheduler:
  module: torch.optim.lr_scheduler
  type: OneCycleLR
  args:
    max_lr: 0.004
    pct_start: 0.1
  interval: step
logger: null
callbacks: {}
trainer:
  epochs: 3
  accelerator: auto
  devices: 1
  threads: 1
  precision: 32-true
  deterministic: true
  compile: false
  resident_gb: 1.0
  monitor: train/loss
  early_stopping: null
  min_delta: 0.0
  gradient_clip: null
  accumulate: 1
  checkpoint_every_steps: 1
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 99
  freeze: []
  log_every_steps: null
