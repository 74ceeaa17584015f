# Predict a class
module: trainrig.tasks
type: Classification
args:
  calibrated: true
