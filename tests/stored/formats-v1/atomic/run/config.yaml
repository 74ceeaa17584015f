format_version: 1
name: atomic
runs_dir: /tmp/v1/atomic/runs
run_dir: /tmp/v1/atomic/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.atomic
  type: AtomicDataLoader
  args:
    data_dir: /tmp/v1/atomic/data
    cutoff: 5.0
    neighbors: build
    check_neighbors: true
    energy_key: energy
    forces_key: forces
    inputs:
    - atomic_numbers
    - edges
    - edge_vectors
    - cutoff
    target:
    - energy
    - forces
    where: null
    transforms: []
    augment: []
    repeats: 1
    length: null
    variable_length: resample
    on_error: raise
    validation_split: 0
    test_split: 0
    split_seed: 0
    split_by: null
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
  module: datasets.atomic
  type: Potential
  args:
    width: 2
    layers: 1
    basis: 4
task:
  module: datasets.atomic
  type: EnergyAndForces
  args:
    energy_weight: 0.8
    force_weight: 1.0
scaling:
  default:
    module: datasets.atomic
    type: Unscaled
  atomic_numbers:
    module: datasets.atomic
    type: Elements
  energy:
    module: datasets.atomic
    type: ReferenceEnergies
  target:
    module: datasets.atomic
    type: ForceScale
optimizer:
  module: torch.optim
  type: Adam
  args:
    lr: 0.006
    fused: true
lr_scheduler:
  module: torch.optim.lr_scheduler
  type: OneCycleLR
  args:
    max_lr: 0.006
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
  monitor: loss
  early_stopping: null
  min_delta: 0.0
  gradient_clip: 1.0
  accumulate: 1
  checkpoint_every_steps: 1
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 99
