# Mean 0 and standard deviation 1, per channel
default: standard
