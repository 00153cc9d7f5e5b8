"""Writing a `.normopt` file, loading it and calling it."""

import concurrent.futures
import gc
import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from runtime import raw_files
from runtime.cases import CASES, make
from runtime.tables import Table, not_sanitized, run
from toys import needs_kernels

from normopt_runtime import BadFile, Declined, Refused, kernels, load

pytestmark = needs_kernels
METADATA = {"labels": list("abcde"), "preprocessing": {"mean": [0.5] * 3}, "source": {"name": "network"}}


@pytest.fixture
def network(tmp_path):
    t, _ = make("network")
    names = {"inputs": ["image"], "outputs": ["features", "scores"]}
    return t.write(tmp_path / "model.normopt", metadata=METADATA, **names)


@pytest.fixture
def difference(tmp_path):
    t = Table("n")
    t.map("sub", t.output(["n", 3]), *(t.input(torch.zeros(2, 3), ["n", 3]) for _ in range(2)))
    return load(t.write(tmp_path / "difference.normopt", inputs=["self", "b"], structure={"output": 0}))


def image(*shape):
    return np.random.default_rng(0).standard_normal(shape or (2, 3, 12, 14), np.float32)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, np.asarray(b), strict=True)


def layers(*sizes):
    """Linear layers, from each size to the next."""
    t = Table()
    x = t.input(torch.randn(3, 1, 1, sizes[0]))
    for number, size in enumerate(sizes[1:], 2):
        y = (t.output if number == len(sizes) else t.buffer)([3, 1, 1, size])
        x = t.conv(x, y, t.filter(torch.randn(size, x[3][3], 1, 1) / x[3][3] ** 0.5))
    return t


@pytest.mark.parametrize("name", [name for name in CASES if "float16" not in name or "False" in name])
def test_a_file_computes_what_its_program_does(name, tmp_path, monkeypatch):
    t, _ = make(name)
    path = t.write(tmp_path / "file")
    for instruction_set in kernels.runnable():
        monkeypatch.setenv("NORMOPT_INSTRUCTION_SET", instruction_set)
        expected = run(t.program(instruction_set).bind(t.example_axes()), t.examples)
        assert_same(load(path)(*(x.numpy() for x in t.examples)), expected)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_weights_that_are_read_in_slices(tmp_path, threads, monkeypatch):
    t = layers(701, 1501, 130, 333, 5)
    path = t.write(tmp_path / "file")
    for instruction_set in kernels.runnable():
        monkeypatch.setenv("NORMOPT_INSTRUCTION_SET", instruction_set)
        assert_same(load(path, threads)(t.examples[0].numpy()), run(t.program(instruction_set).bind(()), t.examples))


def test_it_describes_itself(network):
    model = load(network.parent, threads=np.int64(2))
    assert model.inputs == (("image", np.float32, ("batch", 3, "height", "width")),)
    assert model.outputs == (("features", np.float32, ("batch", 16, "?", "?")), ("scores", np.float32, ("batch", 5)))
    assert (model.labels, model.preprocessing, model.source) == tuple(METADATA.values())
    assert "(image: float32[batch, 3, height, width]) -> (features: float32[batch, 16, ?, ?], scores" in repr(model)
    with pytest.raises(TypeError, match="in each process"):
        pickle.dumps(model)


def test_results_have_the_models_structure_and_are_the_callers_own(tmp_path):
    t, _ = make("network")
    pair = {"tuple": [{"output": 1}, {"value": None}]}
    structure = {"dict": [["pair", pair], [3, {"list": [{"output": 0}]}], ["names", {"value": ["a"]}]]}
    model = load(t.write(tmp_path / "file", structure=structure))
    assert model.labels is model.preprocessing is None
    model(image())["names"].clear()
    first, _ = model(image()), model(-image())
    assert list(first) == ["pair", 3, "names"] and first["names"] == ["a"]
    assert (type(first["pair"]), type(first[3]), first["pair"][1]) == (tuple, list, None)
    actual = [torch.from_numpy(y) for y in (first[3][0], first["pair"][0])]
    torch.testing.assert_close(actual, t.reference(torch.from_numpy(image())), atol=3e-5, rtol=0)


def test_any_array_of_the_right_dtype(network):
    model, x = load(network), np.repeat(image(1, 3, 12, 14), 2, 0)
    expected, kept = model(x), x.copy()
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    strided = np.repeat(x, 2, 3)[..., ::2], np.flip(np.flip(x).copy()), x.copy("F"), np.broadcast_to(x[:1], x.shape)
    for same in *strided, x.astype(">f4"), unaligned, np.frombuffer(x.tobytes(), "f").reshape(x.shape), torch.tensor(x):
        assert_same(model(same), expected)
    assert_same([x], [kept])


def test_scalars_and_empty_outputs(tmp_path):
    t = Table()
    x, y = t.input(torch.tensor(4.0)), t.output([])
    t.map("sqrt", *([*view[:3], [1, 1], [1, 1]] for view in (y, x)))
    t.output([0, 3], torch.int64)
    assert_same(load(t.write(tmp_path / "file"))(np.float32(4)), [np.float32(2), np.zeros((0, 3), np.int64)])


def test_inputs_by_name(difference):
    a, b = image(2, 4, 3)
    assert_same([difference(a, b), difference(a, b=b), difference(b=b, self=a)], [a - b] * 3)


A = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "words"),
    [
        ((A,), {}, TypeError, "got 1 by position"),
        ((A, A, A), {}, TypeError, "got 3 by position"),
        ((A,), {"c": A}, TypeError, "got 1 by position and c by name"),
        ((A, A), {"b": A}, TypeError, "and b by name"),
        ((A, A.astype(float)), {}, TypeError, "b is float64. Convert it with .astype('float32')"),
        ((A, A.astype("int32")), {}, TypeError, "b is int32"),
        ((A, None), {}, TypeError, "b is a NoneType"),
        ((A, A[0]), {}, Refused, "b has the shape [3]"),
        ((A, A[:, :2]), {}, Refused, "--dynamic"),
        ((A, A[:1]), {}, Refused, "n is 2 elsewhere"),
    ],
)
def test_a_wrong_call_is_told_what_the_file_takes(difference, args, kwargs, error, words):
    with pytest.raises(error) as raised:
        difference(*args, **kwargs)
    assert "takes (self: float32[n, 3], b: float32[n, 3]), but" in str(raised.value) and words in str(raised.value)


def test_a_size_that_the_program_does_not_hold_for(network):
    model = load(network)
    with pytest.raises(Refused, match=r"batch=1, height=13, width=14. .*height % 2 == 0 \(model.py:12\)"):
        model(image(1, 3, 13, 14))
    with pytest.raises(Refused, match="batch >= 1"):
        model(image(0, 3, 12, 14))
    with pytest.raises(Refused, match="too large"):
        model(np.broadcast_to(np.float32(0), (2**20, 3, 2**18, 2**18)))


def test_a_nan_in_int8(tmp_path):
    t, _ = make("int8_conv-48-2-1-False-False")
    with pytest.raises(Declined, match="Check the input for NaNs"):
        load(t.write(tmp_path / "file"))(t.examples[0].numpy() * np.float32("nan"))


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**6])
def test_a_wrong_number_of_threads(network, threads):
    with pytest.raises(ValueError, match="threads must be"):
        load(network, threads)


def test_threads_share_a_model_across_more_shapes_than_it_keeps(network):
    model, images = load(network), [image(1, 3, 8, width) for width in range(1, 90)] * 3
    expected = list(map(load(network, 1), images))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(model, images), expected, strict=True):
            assert_same(actual, wanted)


def test_a_model_outlives_its_file(network):
    expected, model = load(network)(image()), load(network)
    with open(network, "r+b") as file:
        file.write(b"\xff" * network.stat().st_size)
        file.truncate(10)
    assert_same(model(image()), expected)


@not_sanitized
def test_dropping_a_model_frees_its_weights_at_once(tmp_path):
    path = layers(*[900] * 12, 4000, 900).write(tmp_path / "file")
    gc.collect()
    model, resident = load(path), lambda: psutil.Process().memory_info().rss
    model(image(3, 1, 1, 900))
    before = resident()
    del model
    assert before - resident() > 0.95 * path.stat().st_size


def test_it_needs_numpy_alone(network):
    code = f"""if True:
        import sys, numpy
        before = set(sys.modules)
        import normopt_runtime
        print(normopt_runtime.load({str(network)!r})(numpy.ones((1, 3, 4, 4), "f"))[1].shape)
        print({{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
    """
    output = subprocess.check_output([sys.executable, "-P", "-c", code], text=True)
    assert output.splitlines() == ["(1, 5)", "{'normopt_runtime'}"]


def test_the_file_is_plain_safetensors_and_always_the_same(tmp_path):
    t, _ = make("layer_norm-True")
    t.constants |= {"same": t.constants["c0"], "turned": torch.randn(3, 4).bfloat16().T, "scalar": torch.tensor(2)}
    first, second = (t.write(tmp_path / name) for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    tensors = safetensors.torch.load_file(first)
    program = json.loads(tensors.pop("normopt.json").numpy().tobytes())
    torch.testing.assert_close(tensors, t.constants, atol=0, rtol=0)
    assert program["table"] == t.table
    assert program["checksums"] == {name: raw_files.checksum(data) for name, data in raw_files.read(first)[1].items()}


def test_every_build_has_the_documented_checksum():
    for size in *range(70), 1001, 65536:
        data = random.Random(size).randbytes(size)
        for name in kernels.runnable():
            assert f"{kernels.load(name).checksum(data):016x}" == raw_files.checksum(data)


def test_a_file_of_version_1_still_opens():
    folder = Path(__file__).with_name("version_1")
    expected = np.load(folder / "expected.npz")
    for actual, name in zip(load(folder)(expected["image"]), ("features", "scores"), strict=True):
        np.testing.assert_allclose(actual, expected[name], atol=3e-5)


@pytest.mark.parametrize("name", ["network", "int8_conv-64-1-3-False-True"])
def test_a_flipped_bit_in_a_weight_or_the_table_is_caught(tmp_path, name):
    path = make(name)[0].write(tmp_path / "file")
    data, generator = path.read_bytes(), random.Random(0)
    header, body = raw_files.split(data)
    del header["__metadata__"]
    for start, end in (entry["data_offsets"] for entry in header.values()):
        for at in start, end - 1, *generator.sample(range(start, end), 10):
            damaged = bytearray(data)
            damaged[at - len(body)] ^= 1 << generator.randrange(8)
            path.write_bytes(damaged)
            with pytest.raises(BadFile, match="checksum is wrong"):
                load(path)


def test_damage_to_any_slice_of_a_large_weight_is_caught(tmp_path):
    path = layers(700, 1500).write(tmp_path / "file")
    data, half = path.read_bytes(), 64 * 700 * 4
    start = len(data) - len(raw_files.split(data)[1])
    swapped = (
        data[:start] + data[start + half : start + 2 * half] + data[start : start + half] + data[start + 2 * half :]
    )
    for damaged in swapped, *(data[:at] + bytes(8) + data[at + 8 :] for at in range(start, len(data), 400_000)):
        path.write_bytes(damaged)
        with pytest.raises(BadFile, match="'c0': its checksum is wrong"):
            load(path)


def test_a_truncated_file(network):
    data = network.read_bytes()
    for size in 9, 100, len(data) // 2, len(data) - 1:
        network.write_bytes(data[:size])
        with pytest.raises(BadFile, match=r"model\.normopt is damaged.* truncated"):
            load(network)


def changed(part, **fields):
    return lambda program, tensors: raw_files.assemble(program | {part: program[part] | fields}, tensors)


def moved(program, tensors):
    header, body = raw_files.split(raw_files.assemble(program, tensors))
    header["c1"]["data_offsets"] = [0, 2**62]
    return raw_files.join(header, body)


BAD_FILES = {
    "empty": (lambda *_: b"", "is empty"),
    "text": (lambda *_: b"version https://git-lfs.github.com/spec/v1\n", "is not a .normopt file"),
    "endless header": (lambda *_: b"\xff" * 8 + b"{}", "is not a .normopt file"),
    "deep header": (lambda *_: raw_files.join(b'{"a":' + b"[" * 100_000, b""), "nested too deeply"),
    "weights alone": (lambda *_: safetensors.torch.save({"w": torch.ones(1)}), "safetensors file with no program"),
    "newer": (lambda *parts: raw_files.assemble(*parts, version=2), "version 2.* Upgrade"),
    "longer": (lambda *parts: raw_files.assemble(*parts) + b"\0", "bytes, not"),
    "overlap": (moved, "overlap"),
    "no JSON": (lambda _, tensors: raw_files.assemble(b"\xff{", tensors), "not JSON"),
    "no table": (lambda *_: raw_files.assemble({}, {}), "'table' is missing"),
    "no weight": (lambda program, _: raw_files.assemble(program, {}), "'f0' has no weight"),
    "host": (changed("table", steps=[{"kernel": "host", "id": 0, "views": []}]), "cannot call back into Python"),
    "unknown axis": (changed("table", axes=["batch", "height", "width", "depth"]), "not the program's axes"),
    "names": (changed("interface", outputs=["one"]), "one name each"),
    "structure": (changed("interface", structure={"output": 2}), "malformed 'output'"),
    "labels": (changed("interface", metadata={"labels": 3}), "'labels'"),
}


@pytest.mark.parametrize(("content", "words"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file(network, content, words):
    network.write_bytes(content(*raw_files.read(network)))
    with pytest.raises(BadFile, match=words) as raised:
        load(network)
    assert str(raised.value).startswith(str(network))


def test_a_path_that_is_no_such_file(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x032.9")
    os.mkfifo(tmp_path / "pipe")
    for name, words in {".": "folder with no model.normopt", "model.onnx": "ONNX", "pipe": "not a regular"}.items():
        with pytest.raises(BadFile, match=words):
            load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")


def test_an_input_that_is_not_dense(tmp_path):
    t, _ = make("softmax")
    t.table["inputs"][0][4] = [1, 7]
    with pytest.raises(BadFile, match="not dense"):
        load(t.write(tmp_path / "file"))


def test_a_file_of_one_shape_has_its_bounds_checked_as_it_loads(tmp_path):
    t, _ = make("softmax")
    t.table["steps"][0]["x"][2] = 6
    with pytest.raises(BadFile, match=r"step 0 \(softmax\): x.* out of the bounds"):
        load(t.write(tmp_path / "file"))


def test_what_no_file_can_hold(tmp_path):
    with pytest.raises(ValueError, match="bfloat16"):
        make("max_pool-bfloat16")[0].write(tmp_path / "file")
    t = Table()
    t.step("host", id=0, views=[])
    with pytest.raises(ValueError, match="calls back"):
        t.write(tmp_path / "file")
    assert not list(tmp_path.iterdir())
