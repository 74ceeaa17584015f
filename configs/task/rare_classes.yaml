# Predict a class, with each class weighing the same however rare it is
module: trainrig.tasks
type: Classification
args:
  class_weights: balanced
  calibrated: true
