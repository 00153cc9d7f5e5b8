"""Where models, their weights and their inputs come from."""
