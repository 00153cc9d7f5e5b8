"""Passes that put in the layers which run on kernels."""
