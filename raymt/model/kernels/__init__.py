"""The operations of the packed path, for CPUs and for GPUs."""
