"""A bundle on disk: its manifest, how it is written and published, and how it is opened again."""
