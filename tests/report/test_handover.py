import html
import re
import subprocess
import sys

import torch
from PIL import Image
from rich.console import Console
from toys import conv, images, net

import normopt
from normopt.cli.tables import show


def test_the_lines_that_are_shown_run_each_file_without_normopt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = net(lambda s, x, step, shift: s.conv(x) * step + shift[:, None, None, None], conv=conv())
    result = normopt.convert(model, (images(), 7, torch.arange(2)), "onnx")
    result.save('o"ut', ["onnx", "pt2", "torchscript"], input_names=["<b>[red]"])
    for folder in (tmp_path, tmp_path / 'o"ut'):
        Image.effect_noise((30, 20), 50).save(folder / "photo.jpg")
    console = Console(record=True, width=200)
    show(console, result.report)
    terminal, page = console.export_text(), (tmp_path / 'o"ut/report.html').read_text()
    for text in (terminal, html.unescape(page)):
        for fact in ("<b>[red]: float32 [batch, 3, 12, 12]", "input_1: int64 [batch]", "20 (IR version 9)", "step = 7"):
            assert fact in text
        assert text.count("output: float32 [batch, 8, ") == 3
    assert "<b>[red]" not in page and terminal.count('Image.open("photo.jpg")') == 3

    shown = "\n".join(line[4:] for line in terminal.partition("Published")[2].splitlines() if line.startswith("    "))
    written = "\n".join(map(html.unescape, re.findall("<pre>(.*?)</pre>", page, re.DOTALL)))
    code = f"import os, sys\nsys.modules['normopt'] = None\n{shown}\nos.chdir('o\"ut')\n{written}"
    code = re.sub(r"(outputs = .*)", r"\1\nprint(tuple(outputs[0].shape)[-3:])", code)
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ran.stdout.splitlines() == ["(8, 12, 12)"] * 6
