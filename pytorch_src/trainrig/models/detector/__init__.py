"""Detectors: models that learn from normal records, and score any record by how it differs."""
