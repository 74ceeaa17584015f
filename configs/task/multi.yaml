# Predict classes and numbers together; give a list as target
module: trainrig.tasks
type: Multi
args:
  calibrated: true
