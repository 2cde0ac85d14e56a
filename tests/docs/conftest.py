import socket
import sys

import pytest
import torch

from recurra import plugins


@pytest.fixture(autouse=True)
def stranger(tmp_path, monkeypatch, no_report):
    """An empty working folder, no network, and nothing trusted."""

    def refuse(*arguments, **_):
        pytest.fail(f"this reaches for the network: {arguments}")  # Not an Exception, so nothing hides it.

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("RECURRA_TRUSTED", str(tmp_path / "trusted"))
    monkeypatch.setattr(plugins, "_loaded", {})
    torch.manual_seed(0)
    yield
    for name in [name for name in sys.modules if name.startswith(("recurra_plugin_", "my_package"))]:
        del sys.modules[name]
