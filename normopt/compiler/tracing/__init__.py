"""Run a model on tensors whose sizes are open, and note its operators and the conditions under which it takes that path."""
