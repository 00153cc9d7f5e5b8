"""Publishing to a folder that cannot be renamed. Mounting takes privileges, so `rename` plays the part."""

import errno
import hashlib
import itertools
import json
import os
from pathlib import Path

import pytest
from toys import images, sample

import normopt
from normopt.bundle.manifest import Manifest, bundle_files
from normopt.bundle.publish import staged

OLD, NEW = ("both", "sub/both", "sub/old", "gone/deep/old"), ("both", "sub/both", "sub/new", "come/new")
MINE = {"notes.txt": "mine", "sub/notes.txt": "mine"}


@pytest.fixture
def volume(tmp_path, monkeypatch):
    place, rename = tmp_path.resolve() / "out", os.rename
    place.mkdir()

    def within_one_mount(source, target):
        if place in (Path(source), Path(target)):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        if Path(source).is_relative_to(place) != Path(target).is_relative_to(place):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    monkeypatch.setattr(os, "rename", within_one_mount)
    monkeypatch.setattr("normopt.bundle.publish._exchange", lambda a, b: False)
    monkeypatch.setattr(os, "fsync", lambda handle: None)  # for speed
    return place


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def bundle(names, mark):
    digest = hashlib.sha256(mark.encode()).hexdigest()
    manifest = {"format_version": 1, "libraries": {"normopt": mark}, "checksums": dict.fromkeys(names, digest)}
    return dict.fromkeys(names, mark) | {"manifest.json": json.dumps(manifest)}


def write(place, names, mark, force=True):
    with staged(place, force) as folder:
        fill(folder, bundle(names, mark))


def contents(place):
    return {path.relative_to(place).as_posix(): path.read_text() for path in place.rglob("*") if path.is_file()}


def stop_at(step, action, patch):
    """Calls `action` before that change to the file system."""
    steps = itertools.count()

    def counted(function):
        def change(*arguments, **options):
            if next(steps) == step:
                action()
            return function(*arguments, **options)

        return change

    for name in ("rename", "unlink", "rmdir"):
        patch.setattr(os, name, counted(getattr(os, name)))


def test_a_real_bundle_goes_into_a_new_volume_and_is_replaced(volume):
    (volume / "lost+found").mkdir()
    result = normopt.convert(sample("resnet"), (images(1, 16),), tune=False)
    result.save(volume, [])
    with pytest.raises(normopt.InputError, match="--force"):
        result.save(volume, [])
    result.save(volume, [], force=True)
    assert not Manifest.read(volume).altered_files(volume)
    assert set(os.listdir(volume)) == bundle_files(volume) | {"lost+found"}
    assert os.listdir(volume.parent) == ["out"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_shows_no_mixture_and_loses_nothing(volume, monkeypatch):
    old, new, outcomes = bundle(OLD, "old") | MINE, bundle(NEW, "new") | MINE, []
    for step in itertools.count():
        write(volume, OLD, "old")
        fill(volume, MINE)
        if not (child := os.fork()):
            try:
                stop_at(step, lambda: os._exit(9), monkeypatch)
                write(volume, NEW, "new")
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        visible = {name: text for name, text in contents(volume).items() if not name.startswith(".")}
        if "manifest.json" in visible:
            assert visible == new or visible.items() <= old.items()
        else:
            with pytest.raises(normopt.InputError, match="cut short"):
                Manifest.read(volume)
        with pytest.raises(normopt.InputError, match="already holds a bundle"):
            write(volume, NEW, "unforced", force=False)
        with pytest.raises(KeyboardInterrupt), staged(volume, force=True):
            raise KeyboardInterrupt
        assert contents(volume) in (old, new) and not list(volume.glob(".*"))
        outcomes.append(contents(volume) == new)
        if status == 0:
            break
    assert outcomes == sorted(outcomes) and not outcomes[0] and sum(outcomes) > 5
    assert not (volume / "gone").exists()


def test_ctrl_c_at_any_step_leaves_a_whole_bundle(volume, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    for step in itertools.count():
        write(volume, OLD, "old")
        try:
            with monkeypatch.context() as patch:
                stop_at(step, interrupt, patch)
                write(volume, NEW, "new")
            break
        except KeyboardInterrupt:
            assert contents(volume) in (bundle(OLD, "old"), bundle(NEW, "new"))
    assert step > 5


def test_without_force_the_slower_writer_gives_way(volume):
    with pytest.raises(normopt.InputError, match="--force"), staged(volume, force=False) as folder:
        fill(folder, bundle(OLD, "slow"))
        write(volume, NEW, "quick", force=False)
    assert contents(volume) == bundle(NEW, "quick")


def test_a_manifest_cannot_have_files_outside_removed(volume):
    fill(volume.parent, {"precious": "mine"})
    fill(volume, {"manifest.json": bundle(["../precious", "link/precious"], "old")["manifest.json"]})
    (volume / "link").symlink_to(volume.parent)
    write(volume, NEW, "new")
    assert (volume.parent / "precious").read_text() == "mine"


def test_the_working_directory_is_not_swapped_away(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mark in "old", "new":
        write(Path(), NEW, mark)
        assert Path("both").read_text() == mark


def test_a_read_only_volume_is_not_called_full(volume, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(normopt.InputError, match=r"Read-only file system\. Make it writable"):
        write(volume, NEW, "new")


def test_a_folder_that_shows_only_at_the_swap_that_it_cannot_move(tmp_path, monkeypatch):
    place, rename = tmp_path.resolve() / "out", os.rename
    place.mkdir()

    def busy(source, target):
        if place in (Path(source), Path(target)):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        rename(source, target)

    monkeypatch.setattr(os, "rename", busy)
    monkeypatch.setattr("normopt.bundle.publish._exchange", lambda a, b: False)
    write(place, OLD, "old")
    fill(place, MINE)
    write(place, NEW, "new")
    assert contents(place) == bundle(NEW, "new") | MINE
    assert list(tmp_path.iterdir()) == [place]


@pytest.fixture(params=["swapped", "filled"])
def either(request, tmp_path):
    return request.getfixturevalue("volume") if request.param == "filled" else tmp_path / "out"


@pytest.mark.parametrize("name", ["sub/new", "both", "gone/deep/old", "come", "sub/new/inside"])
def test_a_file_that_the_user_added_or_changed_is_set_aside(either, name):
    write(either, OLD, "old")
    fill(either, MINE | {name: "precious"})
    notices = []
    with staged(either, True, notices) as folder:
        fill(folder, bundle(NEW, "new"))
    kept = MINE | {f"kept-1/{name}": "precious"}
    assert contents(either) == bundle(NEW, "new") | kept and f"kept-1/: {name}" in notices[0]
    fill(either, {"both": "later"})
    write(either, NEW, "newer")
    assert contents(either) == bundle(NEW, "newer") | kept | {"kept-2/both": "later"}


@pytest.mark.parametrize("manifest", [{"manifest.json": "{"}, {"manifest.json": '{"checksums": 1}'}, {}])
def test_a_damaged_bundle_is_replaced_and_leaves_no_stale_export(either, manifest):
    old = dict.fromkeys(("source.safetensors", "probes.safetensors", "model.onnx", "jax/model.jax"), "old") | manifest
    fill(either, old | MINE)
    with pytest.raises(normopt.InputError, match="--force"):
        write(either, NEW, "new", force=False)
    write(either, NEW, "new")
    assert contents(either) == bundle(NEW, "new") | MINE | {f"kept-1/{name}": text for name, text in old.items()}
