# The training range becomes 0 to 1, per channel
default: minmax
