"""The `cuda` target on a GPU: check a module there, and switch on the kernels that prove right and faster."""
