"""Passes whose results are standard operators, for any device and any format."""
