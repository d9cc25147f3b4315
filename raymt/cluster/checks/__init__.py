"""Checks of machines and clusters, before a run and for `raymt doctor`."""
