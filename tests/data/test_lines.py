import gzip

import pytest

from recurra import InputError
from recurra.data.files import open_unpacked
from recurra.data.lines import as_read, read_lines, read_start, read_string


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_saved_form_gives_the_same_lines(tmp_path, encoding, end):
    (file := tmp_path / "a.txt").write_bytes(end.join(["café", "", "it’s late", ""]).encode(encoding))
    assert [line[1:] for line in read_lines(file)] == [(1, "café"), (2, ""), (3, "it’s late")]


def test_text_in_memory_is_read_as_its_file_is(tmp_path):
    text = "\ufeffcafe\u0301\r\nlate\rnow"
    (file := tmp_path / "a.txt").write_bytes(text.encode())
    assert as_read(text) == read_string(file) == "café\nlate\nnow"


def test_an_empty_file_has_no_lines_and_a_binary_one_is_refused(tmp_path):
    (file := tmp_path / "a.txt").touch()
    assert read_lines(file) == []
    file.write_bytes(bytes(range(255)))
    with pytest.raises(InputError, match=r"a\.txt is not text"):
        read_lines(file)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_last_line_of_a_long_file_counts(tmp_path, encoding):
    (file := tmp_path / "a.txt").write_text(text := "x,y\n" * 100_000 + "é\n", encoding)
    assert read_string(file) == text


def test_the_start_of_a_file_may_end_inside_a_character(tmp_path):
    (file := tmp_path / "a").write_text("東京" * 2000, "utf-8")
    assert read_start(file).startswith("東京東京")


@pytest.mark.parametrize(("name", "pack"), [("a.gz", bytes), ("a.txt", gzip.compress)])
def test_the_content_says_whether_a_file_is_compressed(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(b"words"))
    with open_unpacked(tmp_path / name) as file:
        assert file.read() == b"words"
