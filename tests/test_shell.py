"""The cases of Windows run on every system: under `windows`, the code takes Windows' branches."""

import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import recurra
from recurra import shell
from recurra.cli import main
from recurra.runs import display


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(shell, "sys", Windows())


class Windows:
    platform = "win32"
    stdout = property(lambda _: sys.stdout)


@pytest.mark.parametrize("path", [r"C:\runs\digits-2", "runs/é"])
def test_windows_needs_no_quotes_for_a_plain_path(path, windows):
    assert shell.quote(path) == path


@pytest.mark.parametrize("path", [r"C:\My runs\a", "R&D", "it's", "a,b", "recurra[text]"])
def test_windows_gets_double_quotes(path, windows):
    assert shell.quote(path) == f'"{path}"'


@pytest.mark.parametrize("name", ["my runs", "R&D", "it's"])
def test_the_advice_to_resume_works_as_typed(name, tiny, tmp_path):
    class Stop(recurra.Callback):
        def after_validation(self, trainer, scores):
            raise recurra.RunError("stopped")

    with pytest.raises(recurra.RunError) as stopped:
        recurra.train("digits", tiny, out=tmp_path / name, progress=False, callbacks=[Stop()])
    with pytest.raises(recurra.InputError) as unfinished:
        recurra.load(tmp_path / name).result  # noqa: B018
    for error in stopped, unfinished:
        typed = str(error.value).partition("recurra resume ")[2].partition("`")[0]
        echo = f'{shell.quote(sys.executable)} -c "import sys; print(sys.argv[1:])" {typed}'
        assert subprocess.check_output(echo, shell=True, text=True).strip() == str([str(tmp_path / name)])


def unread(number):
    """Standard output whose reader has left, and the error that a system gives for it."""
    reading, writing = os.pipe()
    os.close(reading)

    def write(text):
        try:
            os.write(writing, text.encode())
        except OSError:
            raise OSError(number, os.strerror(number)) from None

    return SimpleNamespace(write=write, flush=lambda: None, fileno=lambda: writing)


@pytest.mark.parametrize("number", [errno.EPIPE, errno.EINVAL])
def test_progress_outlives_its_reader(number, windows, monkeypatch):
    monkeypatch.setattr(sys, "stdout", unread(number))
    display._print("epoch 1")
    assert os.write(sys.stdout.fileno(), b"more") == 4


def test_a_command_ends_quietly_when_its_reader_leaves(windows, capsys, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setattr(sys, "stdout", unread(errno.EINVAL))
        main(["recipes", "digits"])
    assert (exit.value.code, capsys.readouterr().err) == (1, "")


def test_a_real_pipe_is_recognised_and_a_file_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", unread(errno.EINVAL))
    with pytest.raises(OSError) as error:
        os.write(sys.stdout.fileno(), b"line")
    assert shell.is_closed_pipe(error.value)
    assert not shell.is_closed_pipe(OSError(errno.EINVAL, "Invalid argument", "a?.csv"))
