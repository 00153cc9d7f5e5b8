"""The audit on torch-xla, and the TPU compiler. Both libraries are only ever imported in child processes."""
