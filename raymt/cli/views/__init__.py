"""Print the typed results as text, on standard output.

A view imports anything heavy inside its function, so that `--help` stays quick.
"""
