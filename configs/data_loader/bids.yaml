# @package _global_
# BIDS: windows of T1w scans -> the labels of their masks
defaults:
  - override /model@_global_.model: auto
  - override /task@_global_.task: segmentation
  - override /lr_scheduler@_global_.lr_scheduler: onecycle

name: bids
data_loader:
  module: datasets.bids
  type: BIDSDataLoader
  args:
    data_dir: null
    inputs: [T1w]
    target: dseg
    transforms:
      - module: datasets.bids
        type: NormaliseIntensity
        args:
          fields: ${data_loader.args.inputs}
    window: 32
    repeats: 8
    batch_size: 4
optimizer:
  args:
    lr: 5.0e-3
trainer:
  epochs: 20
  monitor: dice
