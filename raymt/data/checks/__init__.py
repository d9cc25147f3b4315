"""The checks behind `raymt data check`."""
