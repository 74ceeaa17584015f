# @package _global_
# Curves in a long table, in a file each, or in UCR's .tsv and .ts; set data_dir
defaults:
  - override /model@_global_.model: auto
  - override /trainer@_global_.trainer: patient

name: series
data_loader:
  module: datasets.series
  type: SeriesDataLoader
  args:
    data_dir: null
    target: null
    batch_size: 32
    stratify: auto
