import json
from pathlib import Path

from toys import BN, chain, conv, images

import normopt

SOURCE = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(m for _ in range(4) for m in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU())))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if x.max() < 1e6 else x
        return x
"""


def test_a_conversion_that_gained_little_says_so_first_with_one_line_for_each_cause(cli):
    Path("net.py").write_text(SOURCE)
    lines = cli("convert net.py:Net --input-shape 2,3,8,8 --format torchscript -o out").stdout.splitlines()
    assert lines[1] == "Little was optimised: fold-bn left 4 of 4 layers as they were."
    assert "Net branches on tensor values (net.py:9). Convert the part" in lines[2]
    assert lines[3].split()[0] in ("changed", "kept")
    page = Path("out/report.html").read_text()
    assert page.index("Little was optimised") < page.index("Against the original")
    assert len(json.loads(Path("out/report.json").read_text())["shortfall"]["hindrances"]) == 1


def test_a_norm_that_no_conversion_could_fold_is_no_shortfall():
    assert normopt.convert(chain(BN(3), conv()), (images(),)).report.shortfall is None
    assert normopt.convert(chain(BN(3), conv()), (images(),), "onnx").report.shortfall.headline.startswith("Nothing")
