"""Where work runs: the device, the processes, and the signals that stop them."""
