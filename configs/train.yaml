# A loader's preset chooses its model, task and scaling, so it comes after them.
defaults:
  - _self_
  - model: mlp
  - task: regression
  - scaling: standard
  - optimizer: adamw
  - lr_scheduler: plateau
  - trainer: default
  - logger: null
  - callbacks: null
  - data_loader: rddac_force
  - experiment: null

name: run
run_dir: null
seed: 0
report: true
