# @package _global_
# NPS calorimeter: hits -> clusters and trigger
defaults:
  - override /model@_global_.model: gravnet
  - override /task@_global_.task: object_condensation
  - override /scaling@_global_.scaling: nps_hits
  - override /optimizer@_global_.optimizer: nps_hits
  - override /lr_scheduler@_global_.lr_scheduler: cosine
  - override /trainer@_global_.trainer: nps_hits

name: nps_hits
data_loader:
  module: datasets.nps
  type: NPSDataLoader
  args:
    data_dir: null
    find_data: true
    source: npy
    feature_mode: hit
    inputs: [x, pos]
    target: [y, cluster_type]
    validation_split: 0.1
    batch_size: 32
    num_workers: 0
    use_torch_loader: true
