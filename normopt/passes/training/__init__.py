"""Passes that make a training step cheaper."""
