"""Each benchmark is one command, run from the repository's root: python -m benchmarks.NAME"""
