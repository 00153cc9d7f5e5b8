"""Decide whether a candidate computes what the original does. Knows nothing of passes or formats."""
