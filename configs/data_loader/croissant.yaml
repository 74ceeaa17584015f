# @package _global_
# A Croissant record set, or HDF5 files with a table; set data_dir, inputs and target
defaults:
  - override /model@_global_.model: auto

name: croissant
data_loader:
  module: datasets.croissant
  type: CroissantDataLoader
  args:
    data_dir: null
    stratify: auto
    batch_size: 32
