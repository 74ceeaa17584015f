format_version: 1
name: croissant
runs_dir: /tmp/v2/record_set/runs
run_dir: /tmp/v2/record_set/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.croissant
  type: CroissantDataLoader
  args:
    data_dir: /tmp/v2/record_set/data
    view: null
    record_set: null
    image_shapes: null
    exclude: null
    fill_missing: false
    table: null
    id_column: null
    columns: null
    missing_values: null
    date_format: null
    sheet: null
    table_rules: 2
    inputs: null
    target: label
    where: null
    transforms: []
    augment: []
    repeats: 1
    length: null
    variable_length: resample
    on_error: raise
    validation_split: null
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
  type: FCN
  args:
    channels:
    - 4
    kernels:
    - 3
    dropout: 0.0
task:
  module: trainrig.tasks
  type: Classification
  args:
    class_weights: null
    loss: null
    calibrated: true
    positive: null
    threshold: null
    false_alarm_rate: null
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
  early_stopping: null
  min_delta: 0.0
  gradient_clip: null
  accumulate: 1
  checkpoint_every_steps: 1
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 99
  freeze: []
  log_every_steps: null
