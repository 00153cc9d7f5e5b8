"""A program for XLA that runs with no torch: Core ATen, lowered by a table to jax, and serialised by `jax.export`.

`format`, `capturing` and `emulation` import torch. The rest imports jax instead, and runs in a child process, so that
the caller's own jax keeps its devices and a crash in XLA is only an error.
"""
