"""Trained weights: reading them, rebuilding their model, and starting another model from them."""
