"""The way from a model to a bundle, and back."""
