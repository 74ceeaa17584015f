"""Grouping a calorimeter's hits into clusters, and the constants of that calorimeter."""

NCOLS, NROWS = 30, 36
NTIME = 110
"""Samples in a waveform, 4 ns apart."""
TRIGGER_MEV = 1600.0
"""The energy at which the hardware flags a cluster, in run 4599."""
