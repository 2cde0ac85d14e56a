"""Output in a locale that lacks some of its characters."""

import io

import pytest

from tests.samples import bars, write_image_folder


@pytest.fixture
def in_ascii(recurra, monkeypatch):
    def run(line):
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
            assert recurra(line)[0] == 0
        stream.flush()
        return stream.buffer.getvalue()

    return run


def test_predictions_are_utf8(in_ascii, trained, tmp_path):
    write_image_folder(tmp_path / "new", bars(1)[0], ["café 日本"])
    assert "café 日本/0.png,2," in in_ascii(f"predict {trained.path} new").decode()


def test_other_output_escapes_what_the_locale_lacks(in_ascii, trained):
    assert in_ascii(f"report {trained.path} --out café.html").strip() == rb"caf\xe9.html"
