"""Applying a trained model to records on disk, and writing what it predicts."""
