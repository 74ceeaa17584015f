"""The cache: its folder and budget, the columnar store of prepared records, and filling it."""
