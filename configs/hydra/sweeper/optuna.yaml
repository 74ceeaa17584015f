# Optuna chooses each trial's settings from the scores of the trials before
defaults:
  - sampler: tpe

n_trials: 20
n_jobs: 1        # Trials that are handed to the launcher at once.
direction: null  # By default the metric's own.
params: null     # The search space, as on the command line.
storage: null    # A database URL, such as sqlite:///study.db, to go on with the study later.
study_name: null
