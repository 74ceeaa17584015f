# AdamW
module: torch.optim
type: AdamW
args:
  lr: 1.0e-3
  weight_decay: 1.0e-2
  fused: true
