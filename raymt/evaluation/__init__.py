"""Score a model's translations, and look inside its encoders."""
