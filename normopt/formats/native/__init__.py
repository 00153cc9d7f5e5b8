"""The compiled program and its weights in one file, which normopt_runtime runs without torch."""
