# Predict numbers
module: trainrig.tasks
type: Regression
args: {}
