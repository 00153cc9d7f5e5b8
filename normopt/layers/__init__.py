"""The modules that passes put into a model. Under tracing and export, each uses standard operators only."""
