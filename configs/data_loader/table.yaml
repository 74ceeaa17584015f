# @package _global_
# One CSV or Parquet file, a row per record; set data_dir and target
defaults:
  - override /trainer@_global_.trainer: patient

name: table
data_loader:
  module: datasets.table
  type: TableDataLoader
  args:
    data_dir: null
    target: null
    batch_size: 32
