"""A bundle on disk: its manifest, its tensors, how it is published, and how it is read."""
