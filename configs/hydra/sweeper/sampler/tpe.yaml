# A class of optuna.samplers, and its arguments
type: TPESampler
seed: 0
n_startup_trials: 10
