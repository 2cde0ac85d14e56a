import pytest

from recurra import InputError, train
from recurra.tasks.generation import Generated
from tests.tiny import shrink


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("recurra.runs.session.render_report", lambda *_: "")
        for name in ("chars", "music"):
            overrides = shrink(name, folder / "data")[0] | {"train.max_steps": 1, "train.log.samples": 0}
            train(name, overrides, out=folder / name, progress=False)
    return folder


def test_text_is_printed_safely_and_saved_exactly(recurra, runs, tmp_path):
    line = f"sample {runs}/chars --temperature 100 --seed 3 --length 2000 --prompt é"
    status, output, _ = recurra(line)
    assert status == 0 and output.startswith("é") and "\x1b" not in output
    assert recurra(f"{line} --out new/a.txt")[0] == 0
    content = (tmp_path / "new" / "a.txt").read_bytes()
    assert len(content) == 2002 and b"\x1b" in content
    assert output == Generated(content, ".txt").text + "\n"


def test_controls_and_invalid_bytes_are_marked():
    assert Generated(b"a\tb\r\n\x1b[2J\r\xff\xc2\x9b\xc3\xa9", ".txt").text == "a\tb\r\n�[2J���é"
    with pytest.raises(InputError, match="not text"):
        _ = Generated(b"MThd", ".mid").text


def test_no_file_is_lost(recurra, runs, tmp_path):
    (mine := tmp_path / "sample.mid").write_bytes(b"mine")
    assert recurra(f"sample {runs}/music") == (0, "sample-2.mid\n", "")
    assert (tmp_path / "sample-2.mid").read_bytes().startswith(b"MThd")
    line = f"sample {runs}/music --seed 1 --out sample.mid"
    status, _, error = recurra(line)
    assert status == 2 and "--overwrite" in error and mine.read_bytes() == b"mine"
    assert recurra(f"{line} --overwrite")[0] == recurra(line)[0] == 0
    assert mine.read_bytes().startswith(b"MThd")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("chars --length 0", "at least 1"),
        ("chars --length 99999999999", "at most"),
        ("chars --temperature -1", "temperature"),
        ("chars --temperature nan", "temperature"),
        ("chars --seed -1", "seed"),
        ("chars --out .", "cannot write"),
        ("music --out a.wav", "a.mid"),
        ("music --prompt 7", "no key"),
    ],
)
def test_refusals(recurra, runs, arguments, cause):
    status, output, error = recurra(f"sample {runs}/{arguments}")
    assert (status, output) == (2, "") and cause in error


def test_a_classifier_cannot_be_sampled(recurra, trained):
    status, _, error = recurra(f"sample {trained.path}")
    assert status == 2 and "generates nothing" in error
