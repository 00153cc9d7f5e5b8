"""The `cuda` target on a GPU."""
