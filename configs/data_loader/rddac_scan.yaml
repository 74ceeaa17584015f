# @package _global_
# RDDAC: strided scan after drawing -> blank-holder force
defaults:
  - override /trainer@_global_.trainer: patient

name: rddac_scan
data_loader:
  module: datasets.rddac
  type: RDDACDataLoader
  args:
    data_dir: null
    view:
      # Every 40th row and column of a 2000 x 3200 scan.
      height: {field: pointcloud_op10_z, width: 80}
    inputs: [height]
    target: blankholder_force
    transforms:
      # The scanner writes 0 where it got no return.
      - {module: trainrig.transforms, type: MaskMissing, args: {field: height, value: 0}}
    variable_length: error
    validation_split: official
    batch_size: 32
