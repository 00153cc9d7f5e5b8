import gc
import os
import sys
from dataclasses import dataclass

# `python -m pytest` puts the project's folder first, where kernels/ would hide the package that transformers imports.
sys.path.sort(key=lambda folder: os.path.isfile(os.path.join(folder, "kernels.mk")))
os.environ.setdefault("TRITON_INTERPRET", "1")  # before torchvision imports Triton; `make test-gpu` sets 0
os.environ.setdefault("NORMOPT_CORES", "8")  # or a small machine would never cut a kernel into many parts

import pytest
import torch
from typer.testing import CliRunner

from normopt.cli import app
from normopt.conversion import narrow_files, narrowing, tuning
from normopt.conversion.training_step import TrainingStep
from normopt.host.timing import Timing
from normopt.passes import PASSES
from normopt.passes.folds.fold_bn import FoldBatchNorm

os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
# Tiny models take XLA far longer to optimise than to run. `make gate` and `make sweep` keep its default.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_collection_finish():
    """Walking the imported libraries again and again would take a tenth of the tests' time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    """No test depends on a timing: to tuning, every model takes as long as any other.

    Only the original's training step takes twice as long, which spares each conversion a rewrite for every pass.
    In a lower precision, the layers' times are estimated, and each form of a file is twice as fast as float32.
    """

    def measure(models, inputs):
        slow = "original" if isinstance(models.get("original"), TrainingStep) else None
        return {name: Timing(0.02 if name == slow else 0.01, 0.0, 5) for name in models}

    monkeypatch.setattr(tuning, "measure", measure)
    monkeypatch.setattr(narrowing, "seconds_by_weight", lambda model, example, weights: {})
    monkeypatch.setattr(narrow_files._File, "_speedup", lambda self, runner: 2.0)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and requires its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        result = CliRunner().invoke(app, line.split() if isinstance(line, str) else line, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output and "Unexpected" not in result.output
        return result

    return run


@pytest.fixture
def wrong_fold(monkeypatch):
    """Makes fold-bn leave the second convolution of the model 1% too large."""

    @dataclass(frozen=True)
    class WrongFold(FoldBatchNorm):
        def apply(self, plan):
            super().apply(plan)
            [m for m in plan.recording.model.modules() if isinstance(m, torch.nn.Conv2d)][1].weight.data *= 1.01

    monkeypatch.setitem(PASSES, "fold-bn", WrongFold)
