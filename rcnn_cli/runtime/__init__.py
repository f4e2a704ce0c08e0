"""Where and how a model runs: the device, the precision, the fast paths and the processes."""
