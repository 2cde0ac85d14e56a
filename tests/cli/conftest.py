import shlex

import pytest

from recurra.cli import main


@pytest.fixture
def recurra(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process; returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line))
        return exit.value.code, *capsys.readouterr()

    return run
