"""The C interface, and the library that it is in."""

import concurrent.futures
import ctypes
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from runtime import c_interface as api
from runtime import raw_files
from runtime.cases import CASES, make
from runtime.tables import Table, not_sanitized, permuted

import normopt
from normopt.models.loading import load_model
from normopt_runtime import kernels, load

ROOT = Path(__file__).parents[2]
IMAGE = np.random.default_rng(0).standard_normal((2, 3, 12, 14), np.float32)


@pytest.fixture
def network(tmp_path):
    names = {"inputs": ["image"], "outputs": ["features", "scores"]}
    return make("network")[0].write(tmp_path / "model.normopt", metadata={"labels": ["cat", "Möwe 🐦"]}, **names)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_fails(status, words, function, *args):
    with pytest.raises(api.Failed) as raised:
        function(*args)
    assert raised.value.args[0] == status and words in raised.value.args[1]


def compiled(source, folder):
    flags = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread", f"-I{api.FOLDER}"]
    linked = [f"-L{api.FOLDER}", f"-Wl,-rpath,{api.FOLDER}", "-lnormopt", "-lm"]
    subprocess.run(["cc", *flags, source, *linked, "-o", folder / source.stem], check=True)
    return folder / source.stem


@pytest.mark.parametrize("name", [name for name in CASES if "float16" not in name or "False" in name])
def test_it_computes_what_python_does(name, tmp_path):
    t, _ = make(name)
    path, inputs = t.write(tmp_path / "file"), [x.numpy() for x in t.examples]
    assert_same(api.Model(path)(*inputs), load(path)(*inputs))


@pytest.mark.parametrize("dtype", [name for name in api.DTYPES if name])
def test_outputs_come_dense_however_the_program_leaves_them(dtype, tmp_path):
    x = (np.random.default_rng(0).random((2, 33, 70, 2)) * 100).view("c16")[..., 0]
    x = x.astype(dtype) if "c" in dtype else x.real > 50 if dtype == "?" else x.real.astype(dtype)
    t = Table()
    source, y = t.input(torch.from_numpy(x)), t.output(x.shape, torch.from_numpy(x).dtype)
    as_bytes = ([view[0], "uint8", 0, [1, x.nbytes], [x.nbytes, 1]] for view in (y, source))
    t.map("copy", *as_bytes)
    name, own = y[:2]
    views = [permuted(y, 0, 2, 1), [name, own, 71, [32, 23], [70, 3]], [name, own, 5, [], []]]
    views += [[name, own, 0, [3, 70], [0, 1]], [name, own, 0, [0, 3], [3, 1]]]
    expected = [x.transpose(0, 2, 1), x[0, 1:, 1::3], x[0, 0, 5], x[0, [0, 0, 0]], x[0, :0, :3]]
    for whole in 0, 2:  # with none to write in place, and with two
        t.table["outputs"] = views + [y] * whole
        assert_same(api.Model(t.write(tmp_path / "file"))(x), expected + [x] * whole)


def test_it_describes_a_file_that_it_no_longer_needs(network):
    expected, data = load(network)(IMAGE), bytes(bytearray(network.read_bytes()))
    for model in api.Model(network.parent, 3), api.Model(data, 3):
        info = model.info
        specs = *info.inputs[: info.input_count], *info.outputs[: info.output_count]
        assert [(x.name, api.DTYPES[x.dtype], x.shape[: x.rank], x.axes[: x.rank]) for x in specs] == [
            (b"image", "f4", [-1, 3, -1, -1], [b"batch", b"", b"height", b"width"]),
            (b"features", "f4", [-1, 16, -1, -1], [b"batch", b"", b"?", b"?"]),
            (b"scores", "f4", [-1, 5], [b"batch", b""]),
        ]
        assert json.loads(info.interface_json) == raw_files.read(network)[0]["interface"]
        assert (info.instruction_set.decode(), info.threads) == (kernels.runnable()[0], 3)
    ctypes.memset(data, 0xFF, len(data))
    assert_same(model(IMAGE), expected)
    assert api.Model(network, 0).info.threads == load(network).threads


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=50)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"))), st.booleans(), st.none() | st.just(1))
def test_labels_are_read_however_json_spells_them(network, labels, ensure_ascii, indent):
    program, tensors = raw_files.read(network)
    program["interface"]["metadata"] = {"labels": labels}
    program["ignored"] = [2**70, -0.5e-3, 1e300, None, True, {}]
    model = api.Model(
        raw_files.assemble(json.dumps(program, ensure_ascii=ensure_ascii, indent=indent).encode(), tensors)
    )
    assert [label.decode() for label in model.info.labels[: model.info.label_count]] == labels


def test_a_name_that_is_not_utf_8(tmp_path):
    metadata = {"labels": ["caf\udce9", "\ud83d\u0041"], "source": {"name": "caf\udce9.py"}}
    path = make("softmax")[0].write(tmp_path / "file", metadata=metadata)
    model = api.Model(path)
    assert [label.decode() for label in model.info.labels[:2]] == ["caf\ufffd", "\ufffdA"]
    assert load(path).source == metadata["source"]


@pytest.mark.parametrize(
    "text", ["", "{", '{"a":1,}', '{"a" 1}', "[01]", "[1.]", "[-]", "[1e]", '"\\x"', '"\\u12"', '"\n"', "[NaN]", "{}{}"]
)
def test_what_is_not_json(text):
    assert_fails(api.BAD_FILE, "the program is not JSON", api.Model, raw_files.assemble(text.encode(), {}))


def test_a_failed_load_gives_a_status_a_reason_and_no_model(network, monkeypatch):
    data, absent = network.read_bytes(), network.with_name("absent")
    assert_fails(api.CANNOT_OPEN, f"{absent}: No such file", api.Model, absent)
    assert_fails(api.BAD_FILE, "the model in memory is damaged or malformed: it is truncated", api.Model, data[:-1])
    assert_fails(api.BAD_FILE, "is empty", api.Model, b"")
    assert_fails(api.BAD_ARGUMENT, "threads must be", api.Model, network, -1)
    assert_fails(api.BAD_ARGUMENT, "model is null", api.call, "load", bytes(network), 1, None)
    handle = ctypes.c_void_p(1)
    assert_fails(api.BAD_ARGUMENT, "path is null", api.call, "load", None, 1, ctypes.byref(handle))
    assert handle.value is None and not api.library.normopt_describe(None)
    assert_fails(
        api.BAD_ARGUMENT, "data is null", api.call, "load_memory", None, ctypes.c_size_t(9), 1, ctypes.byref(handle)
    )
    t = Table()
    t.output([0] * 17)
    assert_fails(api.BAD_FILE, "more than NORMOPT_MAX_RANK axes: y0", api.Model, t.write(absent))
    monkeypatch.setenv("NORMOPT_INSTRUCTION_SET", "sse9")
    assert_fails(api.BAD_ARGUMENT, "no 'sse9' kernels can run here; choose from", api.Model, network)


def shape(*sizes):
    return {"shape": api.Shape(*sizes)}


@pytest.mark.parametrize(
    ("which", "change", "status", "words"),
    [
        (
            0,
            lambda *_: {"dtype": 0},
            api.BAD_ARGUMENT,
            "takes (image: float32[batch, 3, height, width]), but image has no",
        ),
        (0, lambda *_: {"dtype": 2}, api.BAD_ARGUMENT, "but image is uint8"),
        (0, lambda *_: {"rank": 17}, api.BAD_ARGUMENT, "the rank 17"),
        (0, lambda *_: {"rank": 3}, api.REFUSED, "has the shape [2, 3, 12]"),
        (0, lambda *_: shape(2, 4, 12, 14), api.REFUSED, "--dynamic"),
        (0, lambda *_: shape(2, 3, 11, 14), api.REFUSED, "height % 2 == 0 (model.py:12)"),
        (0, lambda *_: shape(-1, 3, 12, 14), api.REFUSED, "batch >= 1"),
        (0, lambda *_: shape(2**62, 3, 12, 14), api.REFUSED, "overflows"),
        (0, lambda *_: shape(3, 3, 12, 14), api.BAD_ARGUMENT, "needs 6048 bytes, but its `bytes` is 4032"),
        (0, lambda *_: {"data": None}, api.BAD_ARGUMENT, "the data of image is null"),
        (2, lambda x, *_: {"bytes": 39}, api.BAD_ARGUMENT, "scores has the shape [2, 5] and needs 40 bytes"),
        (2, lambda x, y, z: {"data": z.data + 1}, api.BAD_ARGUMENT, "not aligned to 4"),
        (2, lambda x, y, z: {"data": x.data + x.bytes - 4}, api.BAD_ARGUMENT, "scores overlaps that of image"),
        (2, lambda x, y, z: {"data": y.data}, api.BAD_ARGUMENT, "scores overlaps that of features"),
    ],
)
def test_a_wrong_tensor_is_refused_before_anything_is_written(network, which, change, status, words):
    model = api.Model(network)
    results = model.outputs_for(IMAGE)
    inputs, outputs = api.tensors(IMAGE), api.tensors(*results)
    for name, value in change(*inputs, *outputs).items():
        setattr([*inputs, *outputs][which], name, value)
    assert_fails(status, words, model.run, inputs, outputs)
    assert all(np.isnan(y).all() for y in results)


def test_other_wrong_calls(network, tmp_path):
    model, x = api.Model(network), api.tensors(IMAGE)
    assert_fails(api.BAD_ARGUMENT, "input_count is 2", model, IMAGE, IMAGE)
    assert_fails(api.BAD_ARGUMENT, "output_count is 1, but must be 2", model.run, x, x)
    assert_fails(api.BAD_ARGUMENT, "outputs is null", api.call, "run", model.handle, x, 1, None, 2)
    assert_fails(api.BAD_ARGUMENT, "model is null", api.call, "run", None, x, 1, x, 1)
    t, _ = make("int8_conv-48-2-1-False-False")
    assert_fails(api.DECLINED, "NaNs", api.Model(t.write(tmp_path / "int8")), t.examples[0].numpy() * np.float32("nan"))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(api.library.normopt_last_error).result() == b""


def test_a_larger_buffer_serves_and_learns_its_shape(network):
    rooms = np.full((2, 10_000), 7, np.float32)
    outputs = api.tensors(*rooms)
    api.Model(network).run(api.tensors(IMAGE), outputs)
    for room, y, expected in zip(rooms, outputs, load(network)(IMAGE), strict=True):
        assert (y.bytes, tuple(y.shape[: y.rank])) == (room.nbytes, expected.shape)
        assert (room[: expected.size] == expected.ravel()).all() and (room[expected.size :] == 7).all()


def test_threads_share_a_model_across_more_shapes_than_it_keeps(network):
    images = [np.random.default_rng(width).standard_normal((1, 3, 8, width), np.float32) for width in range(1, 90)] * 3
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for actual, expected in zip(pool.map(api.Model(network), images), map(load(network), images), strict=True):
            assert_same(actual, expected)


@not_sanitized
@pytest.mark.parametrize("task", ["arithmetic", "fork", "allocations", "memory"])
def test_a_host_that_traps_forks_cancels_or_has_no_memory(task, tmp_path):
    t = Table("batch")
    x, y = t.input(torch.zeros(1, 4096), ["batch", 4096]), t.output(["batch", 4096])
    t.map("mul", y, t.map("sqrt", t.buffer(["batch", 4096]), x), x)
    t.table["ignored"] = [0.5, "x" * 1_000_000]  # more than malloc has at hand
    host, path = compiled(Path(__file__).with_name("c_host.c"), tmp_path), t.write(tmp_path / "file")
    subprocess.run([host, task, path], env=os.environ | {"NORMOPT_CORES": "4", "MALLOC_ARENA_MAX": "1"}, check=True)


@not_sanitized
def test_the_example_classifies_an_image_as_the_original_does(tmp_path):
    source, model = ROOT / "examples" / "classify.c", load_model("sample:tiny_resnet").module
    pixels = np.random.default_rng(1).integers(0, 256, (40, 48, 3), np.uint8)
    x = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    scores = model(x)[0].detach()
    options = {"mean": [0.5] * 3, "std": [0.5] * 3, "labels": [f"class {i}" for i in range(len(scores))]}
    normopt.convert(model, (x,), **options).save(tmp_path / "out", ["native"], embed_preprocessing=True)
    Image.fromarray(pixels).save(tmp_path / "image.ppm")
    command, image = [compiled(source, tmp_path), tmp_path / "out"], (tmp_path / "image.ppm").read_bytes()

    best, score, label = subprocess.check_output(command, input=image).decode().split(maxsplit=2)
    assert (int(best), label) == (scores.argmax(), f"class {scores.argmax()}\n")
    assert float(score) == pytest.approx(scores.max().item(), abs=1e-4)
    for wrong, words in {image[:-1]: b"cut short", b"P6 1 1 255 abc": b"has the shape [1, 1, 1, 3]"}.items():
        done = subprocess.run(command, input=wrong, capture_output=True)
        assert done.returncode == 1 and words in done.stderr
    assert len(source.read_text().splitlines()) < 60


def test_the_library_exports_its_header_alone_and_needs_no_python():
    def symbols(which):
        listed = subprocess.check_output(["nm", "-D", which, api.FOLDER / "libnormopt.so"], text=True)
        return {line.split()[-1] for line in listed.splitlines()}

    header = (ROOT / "kernels" / "runtime" / "normopt.h").read_text()
    assert symbols("--defined-only") == set(re.findall(r"^\w.* (normopt_\w+)\(", header, re.MULTILINE))
    assert not [name for name in symbols("--undefined-only") if re.match("_?Py|GOMP|omp_", name)]


def test_normopt_runs_on_that_one_library():
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    own = {Path(file).name: os.path.getsize(file) for file in mapped if "/normopt_runtime/" in file}
    assert own.keys() == {"libnormopt.so", "_binding.abi3.so"}
    assert own["_binding.abi3.so"] < own["libnormopt.so"] / 10
