"""Record what a model does in a forward pass, and edit the modules that do it."""
