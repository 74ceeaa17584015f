# Validate and keep a moving average of the weights
average:
  type: EMA
  args:
    decay: 0.999
