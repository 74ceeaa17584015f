# A fully convolutional network that is small enough for a CPU
module: trainrig.models
type: FCN
args:
  channels: [16, 16]
  kernels: [9, 5]
