# Stochastic gradient descent with momentum
module: torch.optim
type: SGD
args:
  lr: 1.0e-2
  momentum: 0.9
