"""What would exhaust the memory is refused, or read in parts."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from toys import net

from normopt import InputError
from normopt.models import images, memory
from normopt.models.arrays import open_arrays
from normopt.models.examples import example_inputs
from normopt.models.images import ImageReader, Preprocessing


@pytest.fixture(autouse=True)
def _half_a_gibibyte(monkeypatch):
    for module in (memory, images):
        monkeypatch.setattr(module, "memory", lambda: 512 << 20)


def pixels_attend(self, x):
    tokens = x.flatten(2).mT
    return x if x.max() > 10 else self.attention(tokens, tokens, tokens)[0]


# The size at which each was seen, or is sure, to take more than that.
HUNGRY = {
    "a batch of one": (lambda: timm.create_model("test_resnet"), (1, 3, 1000, 1000)),
    "a large output": (lambda: nn.Sequential(nn.Conv2d(3, 8, 1), nn.Upsample(scale_factor=4)), (2, 3, 200, 200)),
    "a large kernel": (lambda: nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 1, 7)), (2, 3, 300, 300)),
    "a large input": (lambda: nn.AvgPool2d(8), (2, 3, 1500, 1500)),
    "attention": (lambda: net(pixels_attend, attention=nn.MultiheadAttention(3, 1, batch_first=True)), (2, 3, 99, 99)),
}


@pytest.mark.parametrize(("build", "shape"), HUNGRY.values(), ids=HUNGRY)
def test_a_shape_that_would_not_fit_is_refused(build, shape):
    with pytest.raises(InputError, match=r"GiB.*--input-shape"):
        example_inputs(build().eval(), [shape])
    assert example_inputs(build().eval(), [(2, 3, 32, 32)])


@pytest.mark.parametrize("option", ["--dynamic batch", "--train"])
def test_options_that_take_more_are_counted(cli, option):
    Path("net.py").write_text(
        "from torch import nn\nnet = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(40)), nn.AvgPool2d(64))"
    )
    assert "GiB" in cli(f"convert net.py:net --input-shape 2,3,600,600 {option}", 2).stderr
    assert example_inputs(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.AvgPool2d(64)), [(2, 3, 600, 600)])


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (16, 48)])
@pytest.mark.parametrize("strip", [(3000, 1), (2, 3001)])
def test_a_strip_is_not_enlarged_whole(tmp_path, monkeypatch, mode, size, strip):
    areas, resize = [], Image.Image.resize

    def watched(image, size, *arguments, **options):
        areas.append(size[0] * size[1])
        return resize(image, size, *arguments, **options)

    monkeypatch.setattr(Image.Image, "resize", watched)
    Image.effect_noise(strip, 50).save(tmp_path / "a.png")
    reader = ImageReader(Preprocessing((3, *size), crop_mode=mode), torch.zeros(1, 3, *size))
    assert reader.read(tmp_path / "a.png").pixels.shape == (3, *size) and max(areas) < 40 * size[0] * size[1]


def test_a_panorama_gives_the_pixels_that_timm_does(tmp_path):
    (image := Image.effect_noise((1601, 16), 50).convert("RGB")).save(tmp_path / "a.png")
    settings = Preprocessing((3, 28, 28))
    read = ImageReader(settings, torch.zeros(1, 3, 28, 28)).read(tmp_path / "a.png").pixels
    torch.testing.assert_close(read, timm.data.create_transform(**vars(settings))(image))


def test_a_small_file_of_too_many_pixels_is_refused_by_name(tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "vast.png")
    with pytest.raises(InputError, match=r"vast\.png.*Scale it down"):
        ImageReader(Preprocessing((3, 8, 8)), torch.zeros(1, 3, 8, 8)).read(tmp_path / "vast.png")


def test_a_column_major_array_is_not_read_whole(tmp_path):
    data = np.random.default_rng(0).integers(255, size=(300, 3, 100, 200), dtype=np.uint8)
    np.save(tmp_path / "a.npy", np.asfortranarray(data))
    with open_arrays(tmp_path / "a.npy") as arrays:
        tracemalloc.start()
        rows = arrays["a"].rows(7, 9)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert np.array_equal(rows, data[7:9]) and peak < data.nbytes / 4
