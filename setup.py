"""Adds the compiled kernels to what pyproject.toml says."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent / "wheels"))
import extension

setup(**extension.arguments(with_normopt=True))
