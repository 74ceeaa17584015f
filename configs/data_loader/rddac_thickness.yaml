# @package _global_
# RDDAC: process settings, sheet and oil traverses -> peak force
defaults:
  - override /trainer@_global_.trainer: patient

name: rddac_thickness
data_loader:
  module: datasets.rddac
  type: RDDACDataLoader
  args:
    data_dir: null
    view:
      force_data: force_data
      sheet_thickness_data: sheet_thickness_data
      oil_thickness_data: oil_thickness_data
    inputs: [geometry, blankholder_force, oil_type, sheet, oil]
    target: peak_force
    transforms:
      - {module: datasets.rddac, type: Tare, args: {channels: [total_force]}}
      - module: trainrig.transforms
        type: Peak
        args: {field: force_data, channel: total_force, output: peak_force}
      - {module: datasets.rddac, type: CleanSheet, args: {output: sheet}}
      - {module: trainrig.transforms, type: PickChannels, args: {field: sheet, channels: [sheet_thickness]}}
      - {module: trainrig.transforms, type: MaskMissing, args: {field: sheet}}
      - {module: datasets.rddac, type: CleanOil, args: {output: oil}}
      - {module: trainrig.transforms, type: PickChannels, args: {field: oil, channels: [oil_value]}}
    length: 200
    validation_split: official
    batch_size: 32
