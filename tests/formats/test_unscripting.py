"""Scripted and traced modules go through torch.export, with their sizes open."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import images

from normopt.formats.unscripting import unscripted


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.Conv2d(3, 4, 3, padding="same"), nn.ConvTranspose2d(4, 4, 2, 2), nn.BatchNorm2d(4)]
        )

    def forward(self, x):
        parts = []
        for layer in self.layers:
            x = layer(x)
        for n in range(2):
            parts.append(F.pad(x, [0, (3 - x.shape[3]) // 4 % 3 + n]).mean(3))
        x = torch.cat(parts, 2)
        return {"rows": x.view(x.size(0) * 2, -1), "sum": x.sum(dtype=torch.float64)}


@pytest.mark.parametrize("form", ["traced", "scripted", "inside"])
def test_the_capture_is_right_at_other_sizes(form):
    model, x = Sized().eval(), images(size=8)
    script = torch.jit.trace(model, x, strict=False) if form == "traced" else torch.jit.script(model)
    module = unscripted(nn.Sequential(script) if form == "inside" else script)
    shapes = (dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO),)
    program = torch.export.export(module, (x,), dynamic_shapes=shapes, strict=False).module()
    for shape in ((3, 3, 6, 9), (2, 3, 5, 12), (4, 3, 7, 11)):
        torch.testing.assert_close(program(x := torch.randn(shape)), model(x))
