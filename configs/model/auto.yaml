# Choose the model and its training from the data; what you set wins
module: trainrig.models
type: Auto
args: {}
