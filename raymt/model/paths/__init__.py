"""The two ways to compute a training pass: plain autograd, and the packed fast path."""
