# Warm up to the optimizer's rate, then decay, step by step
module: torch.optim.lr_scheduler
type: OneCycleLR
interval: step
args:
  max_lr: ${optimizer.args.lr}
