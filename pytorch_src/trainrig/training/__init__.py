"""Training a Predictor from a config, and going on with a run that was stopped."""
