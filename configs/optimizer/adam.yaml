# Adam
module: torch.optim
type: Adam
args:
  lr: 1.0e-3
  fused: true
