# AdamW at the rate that suits GravNet
defaults:
  - adamw
  - _self_

args:
  lr: 5.0e-3
