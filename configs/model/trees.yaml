# Gradient-boosted trees over table columns, and over the level, trend and spectrum of series
module: trainrig.models
type: Trees
args: {}
