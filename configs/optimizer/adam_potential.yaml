# Adam, at the high peak rate that suits a small potential
defaults:
  - adam
  - _self_

args:
  lr: 1.0e-2
