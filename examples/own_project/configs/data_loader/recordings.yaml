# @package _global_
# Vibration recordings -> sound or worn
defaults:
  - override /model@_global_.model: spectrum
  - override /task@_global_.task: classification

name: recordings
data_loader:
  module: recordings
  type: RecordingsLoader
  args:
    data_dir: data
    inputs: [shake]
    target: state
    validation_split: 0.15
    test_split: 0.15
