# @package _global_
# A CSV, Parquet or Excel table, a row per record; set data_dir and target
defaults:
  - override /model@_global_.model: auto
  - override /trainer@_global_.trainer: patient

name: table
data_loader:
  module: datasets.table
  type: TableDataLoader
  args:
    data_dir: null
    target: null
    stratify: auto
    batch_size: 32
trainer:
  threads: 1  # The model is too small to gain much from more, and they stall on a busy machine.
