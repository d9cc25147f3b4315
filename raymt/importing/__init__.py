"""Turn a public model in Hugging Face's layout into a raymt model.

To add a family, give it a table in families.py, its tokeniser's files in tokenisers.py, and a rule
for its languages in prompts.py.
"""
