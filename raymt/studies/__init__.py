"""Train a set of runs, and write the report that compares them. runner.py is the way in."""
