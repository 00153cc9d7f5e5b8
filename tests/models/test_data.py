import gc

import numpy as np
import pytest
import safetensors.numpy
import timm.data
import torch
from PIL import Image
from skimage import data as photographs
from toys import images, sample

import normopt
from normopt.models.data import UserInputs
from normopt.models.images import Preprocessing
from normopt.verification.compare import Tolerance
from normopt.verification.dataset import check_stream
from normopt.verification.reference import Reference

CONFIG = Preprocessing((3, 32, 32), (0.5, 0.4, 0.3), (0.2, 0.3, 0.4), "bilinear", 0.9)
PHOTO = Image.fromarray(photographs.astronaut()[:200:2, 100:400:2])


def read(path, example=None):
    inputs = UserInputs(path, example or (images(size=32),), CONFIG)
    return {
        name: x for names, batch in inputs.batches(3, False) for name, x in zip(names, batch[0], strict=True)
    }, inputs


def test_every_kind_of_image_gives_the_same_picture(tmp_path):
    (tmp_path / "sub").mkdir()
    PHOTO.save(tmp_path / "plain.png")
    PHOTO.save(tmp_path / "sub" / "UPPER.JPG", quality=98)
    PHOTO.convert("RGBA").save(tmp_path / "alpha.png")
    PHOTO.convert("CMYK").save(tmp_path / "cmyk.jpeg", quality=98)
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=exif, quality=98)
    PHOTO.convert("L").save(tmp_path / "grey.png")
    Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 257).save(tmp_path / "grey16.png")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.png").write_bytes((tmp_path / "plain.png").read_bytes()[:500])
    (tmp_path / ".DS_Store").write_text("x")
    items, inputs = read(tmp_path)
    transform = timm.data.create_transform(**vars(CONFIG))
    assert len(items) == 7 and torch.equal(items["plain.png"], transform(PHOTO))
    for name, x in items.items():
        torch.testing.assert_close(
            x, transform(PHOTO.convert("L").convert("RGB") if "grey" in name else PHOTO), rtol=0, atol=0.1
        )
    assert inputs.notices() == ["Skipped 2 file(s) that are not readable images: cut.png, notes.txt"]


ARRAY = np.random.default_rng(0).normal(size=(5, 3, 32, 32))
SAVERS = {
    "a.npy": lambda path: np.save(path, ARRAY),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(ARRAY.astype(">f4"))),
    "a.npz": lambda path: np.savez_compressed(path, labels=np.arange(5), images=ARRAY),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"x": ARRAY, "y": np.arange(5)}, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_arrays(tmp_path, name):
    SAVERS[name](tmp_path / name)
    items, _ = read(tmp_path / name)
    assert list(items) == [f"{name}[{i}]" for i in range(5)]
    assert torch.equal(torch.stack(list(items.values())), torch.tensor(ARRAY).float())


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (ARRAY.transpose(0, 2, 3, 1), "channels before height"),
        (ARRAY.astype(np.uint8), "integers"),
        (ARRAY * np.nan, "NaN"),
        (ARRAY[:0], "at least one"),
        (ARRAY.astype(object), "not numbers"),
    ],
)
def test_unusable_arrays(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(normopt.InputError, match=message):
        read(tmp_path / "a.npy")


def test_a_folder_without_images_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(normopt.InputError, match="no readable image"):
        read(tmp_path)


def test_the_worst_input_and_the_agreement_are_found(tmp_path):
    array = ARRAY.copy()
    array[3, 0, 0, 0] = 50
    np.save(tmp_path / "a.npy", array)
    model = sample("resnet")

    def candidate(x):
        return torch.where(x[:, 0, 0, :1] > 10, -model(x), model(x))

    batches = UserInputs(tmp_path / "a.npy", (images(size=32),), None).batches(2, fill=True)
    [row] = check_stream(Reference(model, torch.float32), {"module": candidate}, batches, Tolerance())
    assert (row.passed, row.count, row.top1_agreement, row.worst_input) == (False, 5, 0.8, "a.npy[3]")


def test_memory_does_not_grow_with_the_number_of_images(tmp_path):
    for n in range(60):
        PHOTO.save(tmp_path / f"{n}.jpg")
    model, alive, calls = sample("resnet"), [], iter(range(100))

    def candidate(x):
        if next(calls) in (2, 29):
            gc.collect()
            alive.append(sum(type(o) is torch.Tensor or issubclass(type(o), Image.Image) for o in gc.get_objects()))
        return model(x)

    batches = UserInputs(tmp_path, (images(size=32),), CONFIG).batches(2, fill=False)
    [row] = check_stream(Reference(model, torch.float32), {"module": candidate}, batches, Tolerance())
    assert row.passed and row.count == 60 and alive[1] <= alive[0]
