"""A model after its training: whether its data drifts, and what records turned out to be."""
