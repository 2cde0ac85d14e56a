import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from recurra import InputError
from recurra.data.download import Download

CONTENT = b"the published bytes"
SUMS = {"file": hashlib.sha256(CONTENT).hexdigest()}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "file").write_bytes(CONTENT)
    return tmp_path / "served"


@pytest.fixture
def mirror(served):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def dead_mirror():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/"


def test_a_cached_file_needs_no_network(mirror, dead_mirror):
    folder = Download("set", [mirror], SUMS).fetch()
    assert Download("set", [dead_mirror], SUMS).fetch() == folder
    assert (folder / "file").read_bytes() == CONTENT


def test_the_next_mirror_is_tried(mirror, dead_mirror):
    folder = Download("set", [dead_mirror, f"{mirror}moved/", mirror], SUMS).fetch()
    assert (folder / "file").read_bytes() == CONTENT


def test_a_damaged_cache_is_replaced(mirror):
    file = Download("set", [mirror], SUMS).fetch() / "file"
    file.write_bytes(CONTENT[:4])
    Download("set", [mirror], SUMS).fetch()
    assert file.read_bytes() == CONTENT


def test_wrong_content_is_never_cached(mirror, served, cache):
    (served / "file").write_bytes(b"a login page")
    with pytest.raises(InputError, match="wrong checksum"):
        Download("set", [mirror], SUMS).fetch()
    assert not list((cache / "data" / "set").iterdir())


def test_no_network_gives_each_cause_and_the_remedy(mirror, dead_mirror):
    with pytest.raises(InputError, match=r"no connection to .* answered 404.* set data\.path"):
        Download("set", [dead_mirror, f"{mirror}moved/"], SUMS).fetch()


def test_an_unwritable_cache_is_named(mirror, cache):
    cache.touch()
    with pytest.raises(InputError, match="cannot write to"):
        Download("set", [mirror], SUMS).fetch()
