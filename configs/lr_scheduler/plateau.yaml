# Halve the rate when the monitored score stalls
module: torch.optim.lr_scheduler
type: ReduceLROnPlateau
args:
  factor: 0.5
  patience: 15
