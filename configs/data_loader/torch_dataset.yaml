# @package _global_
# Your own map-style torch Dataset; set dataset={module:my,type:Data}
defaults:
  - override /model@_global_.model: auto

name: torch_dataset
data_loader:
  module: datasets.torch_dataset
  type: TorchDatasetLoader
  args:
    dataset: null
    batch_size: 32
