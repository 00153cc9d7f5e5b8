"""torch's TF32 switches belong to the process, and their first state cannot be restored. So each case is a fork."""

import json
import subprocess
import sys
from pathlib import Path

SETTINGS = [
    "",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'; backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = False; backends.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]


def test_a_conversion_and_its_files_leave_the_switches_as_they_were(tmp_path):
    command = [sys.executable, str(Path(__file__).with_name("switching.py")), str(tmp_path), *SETTINGS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = list(map(json.loads, done.stdout.splitlines()))
    assert len(found) == 2 * len(SETTINGS)
    for setting, untouched, converted in zip(SETTINGS, found[::2], found[1::2], strict=True):
        assert converted == untouched, setting
