import json
import os
import resource
import signal
import subprocess
import sys
import threading

import pytest
from toys import images, sample

import normopt
from normopt.bundle import publish
from normopt.bundle.manifest import checksums
from normopt.bundle.publish import staged

FILES = ("a", "b")


def fill(folder, mark):
    for name in FILES:
        (folder / name).write_text(mark)
    manifest = {"format_version": 1, "libraries": {"normopt": "0"}, "checksums": checksums(folder)}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def write(place, mark, force=True):
    with staged(place, force) as folder:
        fill(folder, mark)


def marks(place):
    return {(place / name).read_text() for name in FILES}


@pytest.fixture(params=["exchange", "two renames"])
def place(request, tmp_path, monkeypatch):
    if request.param != "exchange":
        monkeypatch.setattr(publish, "_exchange", lambda a, b: False)
    write(tmp_path / "bundle", "old")
    return tmp_path / "bundle"


def test_a_bundle_is_replaced_only_with_force_and_keeps_the_users_files(place):
    (place / "notes.txt").write_text("mine")
    with pytest.raises(normopt.InputError, match="--force"):
        write(place, "new", force=False)
    assert marks(place) == {"old"}
    write(place, "new")
    assert marks(place) == {"new"} and (place / "notes.txt").read_text() == "mine"
    assert os.listdir(place.parent) == ["bundle"]


@pytest.mark.parametrize("name", ["thing", "thing/notes.txt", "thing/manifest.json"])
def test_anything_else_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"name": "a web app"}')
    with pytest.raises(normopt.InputError, match="not a bundle"):
        write(tmp_path / "thing", "new")
    assert (tmp_path / name).read_text() == '{"name": "a web app"}'


def test_ctrl_c_leaves_the_old_bundle(place):
    with pytest.raises(KeyboardInterrupt), staged(place, force=True) as folder:
        fill(folder, "new")
        raise KeyboardInterrupt
    assert marks(place) == {"old"} and os.listdir(place.parent) == ["bundle"]


def test_kill_leaves_the_old_bundle_and_the_next_run_clears_up(place):
    code = """if True:
        import os, pathlib, signal, sys
        from normopt.bundle.publish import staged
        with staged(pathlib.Path(sys.argv[1]), force=True) as folder:
            (folder / "a").write_text("new")
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", code, place], cwd=place.parent).returncode == -signal.SIGKILL
    assert marks(place) == {"old"} and len(os.listdir(place.parent)) == 2
    write(place, "newer")
    assert os.listdir(place.parent) == ["bundle"]


def test_two_writers_leave_one_whole_bundle(place):
    barrier = threading.Barrier(2, timeout=30)

    def writer(mark):
        with staged(place, force=True) as folder:
            fill(folder, mark)
            barrier.wait()

    threads = [threading.Thread(target=writer, args=(mark,)) for mark in "xy"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert marks(place) in ({"x"}, {"y"}) and os.listdir(place.parent) == ["bundle"]


def test_without_force_the_slower_writer_gives_way(tmp_path):
    with pytest.raises(normopt.InputError, match="--force"), staged(tmp_path / "b", force=False) as folder:
        fill(folder, "slow")
        write(tmp_path / "b", "quick", force=False)
    assert marks(tmp_path / "b") == {"quick"}


@pytest.mark.parametrize("format", ["pt2", "torchscript"])
@pytest.mark.parametrize("room", ["for nothing", "for the weights"])
def test_a_full_disk_leaves_the_old_bundle(tmp_path, format, room):
    result = normopt.convert(sample("densenet"), (images(1, 16),))
    result.save(tmp_path / "b", [])
    before = {path.name: path.read_bytes() for path in (tmp_path / "b").iterdir()}
    limit = 1000 if room == "for nothing" else len(before["source.safetensors"]) + 1000
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(normopt.InputError, match="Free some space"):
            result.save(tmp_path / "b", [format], force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in (tmp_path / "b").iterdir()} == before
    assert os.listdir(tmp_path) == ["b"]


def test_a_path_that_is_not_utf_8_is_refused_before_the_work(tmp_path):
    with pytest.raises(normopt.InputError, match=r"caf\\xe9.*UTF-8"):
        publish.require_available(tmp_path / os.fsdecode(b"caf\xe9") / "out", False)
