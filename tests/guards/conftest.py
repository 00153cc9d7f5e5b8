import pytest

from normopt.guards.original import Original


@pytest.fixture
def went_back(monkeypatch):
    """Tells whether a call has run the original's layers since it was last asked."""
    calls, call = [], Original.call
    monkeypatch.setattr(Original, "call", lambda *arguments: calls.append(1) or call(*arguments))

    def asked():
        answer = bool(calls)
        calls.clear()
        return answer

    return asked
