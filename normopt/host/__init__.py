"""This machine and its processes: limits, child processes, timing and progress."""
