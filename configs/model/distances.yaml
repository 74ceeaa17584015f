# For task=anomaly: the simpler detector, which takes the mean of four distances
module: trainrig.models
type: DistanceDetector
args: {}
