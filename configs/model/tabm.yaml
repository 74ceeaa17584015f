# An ensemble of perceptrons over embedded table columns
module: trainrig.models
type: TabM
args: {}
