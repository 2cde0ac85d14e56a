import pytest

from recurra.nn import rnn_operators


@pytest.fixture
def scans(monkeypatch):
    """Counts real scans: a layer that always handed over to torch would match torch trivially."""
    calls, real = [], rnn_operators.scan
    monkeypatch.setattr(rnn_operators, "scan", lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls
