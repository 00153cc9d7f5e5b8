"""Passes that put in the layers and the graphs that a GPU has kernels for."""
