"""A TPU rounds the operands of any product that does not ask for float32, which XLA's CPU device would never show."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import conv, images, net

import normopt
from normopt.formats import FORMATS, stablehlo
from normopt.formats.subject import Subject
from normopt.guards.entries import bare

needs_xla = pytest.mark.skipif(bool(stablehlo.missing()), reason=str(stablehlo.missing()))


def forward(self, x):
    x = self.up(self.conv(x))
    x = F.interpolate(x, size=11, mode="bilinear") + F.interpolate(x, size=11, mode="bicubic", antialias=True)
    tokens = (F.adaptive_avg_pool2d(x, 3) + F.avg_pool2d(x, 4, 3)).flatten(2).mT
    tokens = self.attention(tokens, tokens, tokens)[0] + F.scaled_dot_product_attention(tokens, tokens, tokens)
    tokens = self.lstm(tokens[:, :2])[0]
    pairs = torch.einsum("bic,bjc->bij", tokens, tokens) + torch.baddbmm(tokens[..., :2], tokens, tokens.mT)
    row = self.head.weight[0]
    return self.head(tokens), pairs, tokens[0] @ row, row @ row


@pytest.mark.parametrize("format", ["jax", pytest.param("stablehlo", marks=needs_xla)])
def test_every_product_asks_for_float32(format, tmp_path):
    layers = {"up": nn.ConvTranspose2d(8, 4, 2, 2), "attention": nn.MultiheadAttention(4, 2, batch_first=True)}
    model = net(forward, conv=conv(), lstm=nn.LSTM(4, 4, batch_first=True), head=nn.Linear(4, 4), **layers)
    model = normopt.convert(model, (images(size=8),), "tpu", audit=False).model
    FORMATS[format].export(Subject(bare(model), (images(size=8),), None, None, None), tmp_path / format)
    [file] = tmp_path.rglob("*.mlir")
    found = re.findall(r"(?:stablehlo|mhlo)\.(?:convolution|dot|einsum).*", file.read_text())
    assert len(found) >= 12 and [line for line in found if line.count("HIGHEST") != 2] == []
