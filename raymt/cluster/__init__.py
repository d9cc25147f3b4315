"""Run a training plan on Ray: start-up, launch, supervision and restarts."""
