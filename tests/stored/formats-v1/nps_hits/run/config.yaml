format_version: 1
name: nps_hits
runs_dir: /tmp/v1/nps_hits/runs
run_dir: /tmp/v1/nps_hits/run
seed: 0
report: false
init_from: null
data_loader:
  module: datasets.nps
  type: NPSDataLoader
  args:
    dataset: null
    shuffle: true
    batch_size: 2
    validation_split: 1
    num_workers: 0
    use_torch_loader: true
    source: npy
    feature_mode: hit
    paths: null
    data_dir: /tmp/v1/nps_hits/data
    logger: null
    max_files: null
    metadata: null
    labelled: true
    find_data: true
    inputs:
    - x
    - pos
    target:
    - y
    - cluster_type
    where: null
    transforms: []
    augment: []
    repeats: 1
    length: null
    variable_length: resample
    on_error: raise
    test_split: 0
    split_seed: 0
    split_by: null
    folds: null
    fold: null
    shuffle_block: null
    start_method: null
    cache: true
    cache_gb: 20.0
model:
  module: datasets.nps
  type: HitGnnOcModel
  args:
    d_model: 4
    n_gravnet_layers: 1
    gravnet_k: 8
    gravnet_space_dimensions: 4
    gravnet_propagate_dimensions: 2
    gravnet_scale: 10.0
    oc_mlp_pos_nlayers: 2
    oc_mlp_pos_hidden: 4
    oc_mlp_pos_out: 4
    oc_mlp_dropout: 0.0
    oc_mlp_beta_nlayers: 2
    oc_mlp_beta_hidden: 4
    out_nlayers: 2
    out_hidden: 4
task:
  module: datasets.nps
  type: ObjectCondensation
  args:
    q_min: 0.3
    margin: 1.0
    attr_scale: 1.0
    repul_scale: 2.0
    coward_scale: 2.0
    noise_scale: 0.1
    feat_scale: 1.0
    noise_idx: -1
    beta_thres: 0.1
    dist_thres: 0.5
    sig_thres: 0.5
    empty_idx: -1
    clustering: paper
    figures: true
    num_det_plots: 10
    seed: 42
scaling:
  x:
    module: datasets.nps
    type: HitScaler
  pos:
    type: FixedScaler
    args:
      offset:
      - 15
      - 18
      scale:
      - 15
      - 18
  target:
    module: datasets.nps
    type: LabelScaler
optimizer:
  module: torch.optim
  type: AdamW
  args:
    lr: 0.005
    weight_decay: 0.01
    fused: true
lr_scheduler:
  module: torch.optim.lr_scheduler
  type: CosineAnnealingLR
  args: {}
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
