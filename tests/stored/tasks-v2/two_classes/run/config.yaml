format_version: 1
name: table
runs_dir: /tmp/tasks-v2/runs
run_dir: /tmp/tasks-v2/two_classes/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.table
  type: TableDataLoader
  args:
    data_dir: /tmp/tasks-v2/data/runs.csv
    id_column: null
    columns: null
    exclude: null
    fill_missing: false
    missing_values: null
    date_format: null
    sheet: null
    table_rules: 2
    inputs:
    - force
    - peak
    - work
    target: oil
    where: null
    transforms: []
    augment: []
    repeats: 1
    length: null
    variable_length: resample
    on_error: raise
    validation_split: 16
    test_split: 0
    split_seed: 0
    split_by: null
    split_in_order: null
    stratify: auto
    folds: null
    fold: null
    batch_size: 16
    shuffle: true
    shuffle_block: null
    num_workers: 0
    start_method: null
    cache: true
    cache_gb: 20.0
model:
  module: trainrig.models
  type: MLP
  args:
    hidden:
    - 4
    dropout: 0.0
    batch_norm: false
task:
  module: trainrig.tasks
  type: Classification
  args:
    class_weights: null
    loss: null
    calibrated: true
    positive: null
    threshold: null
    false_alarm_rate: 0.3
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
  epochs: 3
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
  checkpoint_every_steps: 1
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 99
  freeze: []
  log_every_steps: null
