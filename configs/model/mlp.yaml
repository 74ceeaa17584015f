# A multilayer perceptron over all inputs, flattened
module: trainrig.models
type: MLP
args: {}
