"""The audit, and the TPU compiler. torch-xla, jax and libtpu are only ever imported in child processes."""

# For each TPU: a slice of it, as the compiler names it, and the GiB of memory that one of its devices has.
TPUS = {
    "v3": ("v3:2x2", 16),
    "v4": ("v4:2x2x1", 32),
    "v5e": ("v5e:2x2", 16),
    "v5p": ("v5p:2x2x1", 95),
    "v6e": ("v6e:2x2", 32),
}
