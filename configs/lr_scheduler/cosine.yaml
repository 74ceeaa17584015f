# Cosine decay over the whole run, step by step
module: torch.optim.lr_scheduler
type: CosineAnnealingLR
interval: step
args: {}
