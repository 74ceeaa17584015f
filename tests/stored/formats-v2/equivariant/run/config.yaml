format_version: 1
name: atomic
runs_dir: /tmp/v2/equivariant/runs
run_dir: /tmp/v2/equivariant/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.atomic
  type: AtomicDataLoader
  args:
    data_dir: /tmp/v2/equivariant/data
    cutoff: 3.0
    neighbors: build
    check_neighbors: true
    energy_key: energy
    forces_key: forces
    stress_key: stress
    virials_key: null
    partial_labels: true
    isolated_atoms: true
    inputs:
    - atomic_numbers
    - edges
    - edge_vectors
    - cutoff
    target:
    - energy
    - forces
    - stress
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
    stratify: null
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
  type: EquivariantPotential
  args:
    width: 2
    layers: 2
    degree: 2
    basis: 8
task:
  module: datasets.atomic
  type: EnergyAndForces
  args:
    energy_weight: 0.8
    force_weight: 1.0
    stress_weight: 0.25
    force_error: length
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
  module: trainrig.optimizers
  type: SOAP
  args:
    lr: 0.005
    betas:
    - 0.95
    - 0.99
    eps: 1.0e-08
    weight_decay: 0.01
    refresh: 40
  groups: []
lr_scheduler:
  module: torch.optim.lr_scheduler
  type: OneCycleLR
  args:
    max_lr: 0.005
    pct_start: 0.03
    anneal_strategy: linear
    cycle_momentum: false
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
  monitor: loss
  early_stopping: null
  min_delta: 0.0
  gradient_clip: 1.0
  accumulate: 1
  checkpoint_every_steps: 1
  checkpoint_every_seconds: 60.0
  keep_checkpoints: 99
  freeze: []
  log_every_steps: null
