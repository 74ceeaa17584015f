# Random convolution kernels, shapelets and a ridge head, over series and any table columns
module: trainrig.models
type: Rocket
args: {}
