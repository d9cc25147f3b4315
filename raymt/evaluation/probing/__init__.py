"""Probe a model's frozen encoders, and draw maps of their sentence vectors."""
