import os

import pytest

from normopt.errors import ExportError
from normopt.host.child import Child, Crashed


@pytest.fixture
def child():
    yield (child := Child("the library", "math", {"SETTING": "on"}))
    child.stop()


def test_one_process_serves_every_call_whatever_it_prints(child):
    first = child.call("os:getpid")
    assert child.call("os:write", 1, b"chatter") == 7
    assert child.call("os:getenv", "SETTING") == "on" and child.call("os:getpid") == first != os.getpid()


def test_an_exception_is_reported_and_a_disk_error_stays_one(child, tmp_path):
    with pytest.raises(ExportError, match=r"the library fails \(ValueError: "):
        child.call("math:sqrt", -1)
    with pytest.raises(FileNotFoundError):
        child.call("os:stat", str(tmp_path / "absent"))


def test_a_native_abort_becomes_an_error_and_the_next_call_starts_again(child):
    abort = "import os; os.write(2, b'F0 x.cc:1] Check failed: rank\\n@ 0x7f\\n'); os.abort()"
    with pytest.raises(Crashed, match=r"the library crashed: Abort.* \(Check failed: rank\)"):
        child.call("builtins:exec", abort)
    assert child.call("math:sqrt", 4) == 2
