# Adam, at the high peak rate that suits a small potential
defaults:
  - adam
  - _self_

args:
  lr: 6.0e-3
