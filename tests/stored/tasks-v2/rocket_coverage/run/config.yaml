format_version: 1
name: series
runs_dir: /tmp/tasks-v2/runs
run_dir: /tmp/tasks-v2/rocket_coverage/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.series
  type: SeriesDataLoader
  args:
    data_dir: /tmp/tasks-v2/data
    samples: null
    table: null
    id_column: null
    channels: null
    time: time
    units: null
    repeated_times: error
    fill_missing: false
    columns: null
    missing_values: null
    date_format: null
    sheet: null
    inputs:
    - signal
    - temp
    target: peak
    where: null
    transforms:
    - module: trainrig.transforms
      type: MaskMissing
      args:
        field: temp
    augment: []
    repeats: 1
    length: null
    variable_length: resample
    on_error: raise
    validation_split: 0
    test_split: 0
    split_seed: 0
    split_by: null
    split_in_order: null
    stratify: auto
    folds: null
    fold: null
    batch_size: 32
    shuffle: true
    shuffle_block: null
    num_workers: 0
    start_method: null
    cache: true
    cache_gb: 20.0
model:
  module: trainrig.models
  type: Rocket
  args:
    kernels: 24
    positions: 2048
    train_head: false
task:
  module: trainrig.tasks
  type: Regression
  args:
    loss: null
    coverage: 0.8
scaling:
  default: standard
optimizer:
  module: torch.optim
  type: AdamW
  args:
    lr: 0.001
    weight_decay: 0.01
    fused: true
  groups: []
lr_scheduler:
  module: torch.optim.lr_scheduler
  type: ReduceLROnPlateau
  args:
    factor: 0.5
    patience: 15
  interval: epoch
logger: null
callbacks: {}
trainer:
  epochs: 300
  accelerator: auto
  devices: 1
  threads: 1
  precision: 32-true
  deterministic: true
  compile: false
  resident_gb: 1.0
  monitor: loss
  early_stopping: 50
  min_delta: 0.0
  gradient_clip: null
  accumulate: 1
  checkpoint_every_steps: null
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 2
  freeze: []
  log_every_steps: null
