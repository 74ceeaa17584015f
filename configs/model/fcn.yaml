# A fully convolutional network over series or images
module: trainrig.models
type: FCN
args: {}
