# @package _global_
# RDDAC: process parameters -> force over punch depth, with an anomaly score
defaults:
  - override /task@_global_.task: force_curves
  - override /scaling@_global_.scaling: per_row
  - override /trainer@_global_.trainer: patient

name: rddac_force
data_loader:
  module: datasets.rddac
  type: RDDACDataLoader
  args:
    data_dir: null
    view: force-curve
    inputs: [geometry, blankholder_force, oil_type, mean_punch_temp]
    target: force
    transforms:
      - {module: datasets.rddac, type: Tare}
      - {module: datasets.rddac, type: AlignOnDepth, args: {points: 121}}
    validation_split: official
    batch_size: 64
trainer:
  threads: 1  # The model is too small to gain much from more, and they stall on a busy machine.
