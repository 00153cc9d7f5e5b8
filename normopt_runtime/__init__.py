"""Runs the programs that normopt compiles. It needs numpy alone."""
