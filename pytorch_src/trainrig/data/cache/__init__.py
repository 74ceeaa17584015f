"""Prepared records on disk: the cache folder, the columnar store, and filling it."""
