# @package _global_
# Any Croissant-described HDF5 data; set data_dir, view, inputs and target
# model=auto gives better scores than this preset's small perceptron.
name: croissant
data_loader:
  module: datasets.croissant
  type: CroissantDataLoader
  args:
    data_dir: null
    stratify: auto
    batch_size: 32
