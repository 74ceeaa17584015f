# Median 0 and interquartile range 1, per channel
default: robust
