# Random search
type: RandomSampler
seed: 0
