"""From one call of a model to a program of kernel calls, for any size that it holds for."""
