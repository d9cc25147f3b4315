"""Follow a run's events into MLflow and the progress display."""
