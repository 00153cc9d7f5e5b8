"""Passes that merge what is constant into the weights."""
