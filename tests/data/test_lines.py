import pytest

from recurra import InputError
from recurra.data.lines import as_read, read_lines, read_string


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
