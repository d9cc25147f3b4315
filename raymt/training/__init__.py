"""What each worker runs: the step, optimisers, validation and checkpoints. It needs no Ray."""
