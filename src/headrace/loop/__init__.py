"""The training loop. It knows a workload only through `protocol`."""
