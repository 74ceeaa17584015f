# Halve the rate every 20 epochs
module: torch.optim.lr_scheduler
type: StepLR
args:
  step_size: 20
  gamma: 0.5
