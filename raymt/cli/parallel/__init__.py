"""`raymt translate --workers`, which spreads a file's lines over Ray actors.

`driver.py` reads and writes the text, `worker.py` translates it, and `pinning.py` gives all the
workers the same weights.
"""
