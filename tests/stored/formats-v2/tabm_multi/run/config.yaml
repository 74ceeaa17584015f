format_version: 1
name: table
runs_dir: /tmp/v2/tabm_multi/runs
run_dir: /tmp/v2/tabm_multi/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.table
  type: TableDataLoader
  args:
    data_dir: /tmp/v2/tabm_multi/data/table.csv
    id_column: null
    columns: null
    exclude: null
    fill_missing: true
    missing_values: null
    date_format: null
    sheet: null
    table_rules: 2
    inputs: null
    target:
    - y
    - state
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
    split_in_order: day
    stratify: auto
    folds: null
    fold: null
    batch_size: 64
    shuffle: true
    shuffle_block: null
    num_workers: 0
    start_method: null
    cache: true
    cache_gb: 20.0
model:
  module: trainrig.models
  type: TabM
  args:
    hidden:
    - 4
    members: 2
    embedding: 2
    bins: 4
    dropout: 0.1
    most_categories: 20000
task:
  module: trainrig.tasks
  type: Multi
  args:
    classes: null
    weights: null
    coverage: 0.8
    calibrated: true
    loss: null
scaling:
  default: standard
  text_inputs: open_category
optimizer:
  module: torch.optim
  type: AdamW
  args:
    lr: 0.004
    weight_decay: 0.05
    fused: true
    betas:
    - 0.9
    - 0.99
  groups:
  - match:
    - '*bias*'
    weight_decay: 0
lr_scheduler:
  module: torch.optim.lr_scheduler
  type: OneCycleLR
  args:
    max_lr: 0.004
    pct_start: 0.12
    cycle_momentum: false
  interval: step
logger: null
callbacks:
  average:
    module: trainrig.callbacks
    type: EMA
    args:
      decay: 0.99
      warmup: true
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
  early_stopping: 10
  min_delta: 0.0
  gradient_clip: null
  accumulate: 1
  checkpoint_every_steps: 1
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 99
  freeze: []
  log_every_steps: null
