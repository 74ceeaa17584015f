# @package _global_
# Typed tar shards: any field from any others; set data_dir, inputs and target
defaults:
  - override /model@_global_.model: auto
  - override /task@_global_.task: rare_classes
  - override /trainer@_global_.trainer: short

name: shards
data_loader:
  module: datasets.shards
  type: ShardDataLoader
  args:
    data_dir: null
    inputs: [waveform]
    target: anomaly
    stratify: auto
    batch_size: 64
