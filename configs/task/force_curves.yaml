# Curves, beside the mean curve of each press setting
defaults:
  - curves
  - _self_

args:
  group_by: [geometry, blankholder_force, oil_type]
