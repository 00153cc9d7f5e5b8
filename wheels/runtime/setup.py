"""Adds the library to what pyproject.toml says."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import extension

setup(**extension.arguments(with_normopt=False))
