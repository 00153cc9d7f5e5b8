"""Follows the container guide. The Dockerfile's COPY and CMD are done by hand, in a Python that cannot import torch."""

import contextlib
import copy
import http.client
import io
import json
import os
import re
import runpy
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import skimage.data
import timm
import torch
from guides import stand_ins
from guides.walking import GUIDES, walk
from PIL import ExifTags, Image, ImageOps
from processes import wait_for

import normopt_runtime

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "examples/serve/Dockerfile").read_text()
CONVERTING, CALLING = GUIDES["serve-from-a-container"].read_text().split("## Send a photo")
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, normopt=None); import gunicorn.app.wsgiapp as g; g.run()"
CAT = Image.fromarray(skimage.data.chelsea())


def encoded(photo, kind="PNG", orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    photo.save(file, kind, exif=exif)
    return file.getvalue()


@pytest.fixture(scope="module")
def original():
    if stand_ins.REAL:
        return timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    torch.manual_seed(0)
    model = stand_ins.seeded(timm.create_model("resnet50.a1_in1k", channels=(8, 8, 8, 8), layers=(1, 1, 1, 1)))
    model.fc.bias.data[[285, 281, 282]] += torch.tensor([9.0, 8.0, 7.0])  # the classes that the guide shows
    model.fc.weight.data[[281, 282]] = model.fc.weight.data[285].clone()
    return model


@pytest.fixture(scope="module")
def image(original, tmp_path_factory):
    """The image's working directory."""
    context, folder = tmp_path_factory.mktemp("context"), tmp_path_factory.mktemp("app")
    (context / "examples").symlink_to(ROOT / "examples")
    with contextlib.chdir(context), pytest.MonkeyPatch.context() as monkeypatch:
        if not stand_ins.REAL:
            monkeypatch.setattr(timm, "create_model", lambda *_, **__: copy.deepcopy(original))
        walk(CONVERTING)
    for source in re.search(r"^COPY --\S+ (.*) \./$", DOCKERFILE, re.MULTILINE)[1].split():
        shutil.copy(context / source, folder)
    return folder


@pytest.fixture(scope="module")
def server(image):
    _, *arguments = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    environment, log = {**os.environ, "NORMOPT_CORES": "4", "WEB_CONCURRENCY": "2"}, image / "log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as errors:
        arguments[arguments.index("--bind") + 1] = f"fd://{listener.fileno()}"
        command, address = [sys.executable, "-c", WITHOUT_TORCH, *arguments], f"127.0.0.1:{listener.getsockname()[1]}"
        process = psutil.Popen(command, cwd=image, env=environment, stderr=errors, pass_fds=[listener.fileno()])
    try:
        wait_for(lambda: process.poll() is not None or log.read_text().count("Serving") == 2)
        assert process.poll() is None, log.read_text()
        yield SimpleNamespace(process=process, address=address, log=log)
    finally:
        process.terminate()
        assert process.wait() == 0


def ask(server, body, method="POST"):
    with contextlib.closing(http.client.HTTPConnection(server.address)) as connection:
        connection.request(method, "/", body)
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_guide_prints_what_it_shows(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    CAT.save("cat.jpg", quality=92)
    walk(CALLING.replace("127.0.0.1:8000", server.address))


def photos():
    """Each body, and the picture that it holds where Pillow's usual steps do not give that."""
    for orientation in range(1, 9):
        yield encoded(CAT, "JPEG", orientation), None
    for size in (300, 451), (233, 700), (37, 20), (1, 1):
        yield encoded(CAT.resize(size), "WEBP"), None
    for mode in "L", "P", "RGBA", "CMYK":
        yield encoded(CAT.convert(mode), "JPEG" if mode == "CMYK" else "PNG"), None
    yield encoded(Image.fromarray(np.asarray(CAT.convert("L"), np.uint16) * 257)), CAT.convert("L")


def test_the_answers_are_the_originals(server, original):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    for body, picture in photos():
        picture = picture or ImageOps.exif_transpose(Image.open(io.BytesIO(body)))
        scores, classes = original(transform(picture.convert("RGB"))[None])[0].softmax(0).topk(3)
        status, answer = ask(server, body)
        assert status == 200 and [x["class"] for x in answer["classes"]] == classes.tolist()
        assert [x["score"] for x in answer["classes"]] == pytest.approx(scores.tolist(), abs=2e-5)


def test_a_bad_request_gets_its_reason_and_ends_no_worker(server):
    workers = server.process.children()
    for body, status, reason in [
        (b"", 400, "empty"),
        (encoded(CAT, "JPEG")[:5000], 400, "not a whole"),
        (bytes(40_000_000), 413, "20,000,000 bytes"),
        (encoded(Image.new("1", (8001, 8000))), 413, "64,000,000 pixels"),
        (encoded(Image.new("1", (1200, 1))), 413, "once it is resized"),
    ]:
        found, answer = ask(server, body)
        assert found == status and reason in answer["error"]
    assert ask(server, None, "GET")[0] == 405
    assert server.process.children() == workers


def test_workers_divide_the_cores_and_are_forked_again_without_the_file(server, image):
    before = ask(server, encoded(CAT))
    model = (image / "model.normopt").read_bytes()
    (image / "model.normopt").write_bytes(b"another file")
    try:
        for worker in server.process.children():
            worker.kill()
        wait_for(lambda: server.process.poll() is not None or server.log.read_text().count("Serving") == 4)
        assert ask(server, encoded(CAT)) == before
        assert re.findall(r"threads=(\d+)", server.log.read_text()) == ["2"] * 4
    finally:
        (image / "model.normopt").write_bytes(model)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"embedded": False}, "--embed-preprocessing"),
        ({"crop_mode": "squash"}, "Rewrite `prepare`"),
        ({"library": "transformers"}, "Rewrite `prepare`"),
    ],
)
def test_the_app_does_not_start_on_a_model_with_other_steps(image, monkeypatch, change, advice):
    model = normopt_runtime.load(image / "model.normopt")
    model.preprocessing.update(change)
    monkeypatch.setattr(normopt_runtime, "load", lambda path: model)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # which the app sets
    with pytest.raises(SystemExit, match=advice):
        runpy.run_path(str(image / "app.py"))
