"""Configs: every setting (schema.py), the presets, and loading.

load.py is the way in. It reads files and overrides through sources.py, resolves `${...}` through
interpolation.py, and builds the schema's dataclasses through convert.py.
"""
