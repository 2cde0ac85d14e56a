"""Every command refuses a useless path with status 2 and a line that names it, and leaves nothing behind."""

import random
from pathlib import Path

import pytest
from typer.main import get_command

from recurra import recipes, tasks
from recurra.cli import app
from recurra.runs.folder import RunFolder
from recurra.runs.recipe import resolve, to_yaml
from recurra.runs.run import Run
from tests.tiny import shrink

NOISE = random.Random(0).randbytes(4096)
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))
FILES = {
    "empty.yaml": b"",
    "empty": b"",
    "noise.bin": NOISE,
    "noise.npy": NOISE,
    "prose.txt": b"Dear all,\n\nthis is a letter.\n",
    "aliases.yaml": f"task: pixels\n{ALIASES}".encode(),
    "merges.yaml": f"task: pixels\n{MERGES}".encode(),
    "cycle.yaml": b"task: pixels\ndata: &data {path: *data}\n",
    "nested.yaml": b"task: " + b"[" * 20_000 + b"]" * 20_000,
    "dotted.yaml": b"task: pixels\n" + b"model.options." + b"a." * 400 + b"a: 1\n",
    "letters/prose.txt": b"Dear all,\n",
    "keras/model.json": b'{"format": "layers-model", "modelTopology": {}}',
    "keras/model.safetensors": NOISE,
    "nested/model.json": b"[" * 100_000,
    "nested/model.safetensors": b"",
    "conda/recipe.yaml": b"package: {name: mine}\n",
}
PATHS = ["absent/absent", "vacant", *dict.fromkeys(name.partition("/")[0] for name in FILES)]

# By command, a line for each path that it reads.
LINES = {
    "train": ["{path}", "{path} --out new", "digits train.init={path} {data}"],
    "resume": ["{path}"],
    "eval": ["{path}", "{run} {path}"],
    "predict": ["{path} {inputs}", "{run} {path} --out new/labels.csv"],
    "recipes": ["{path}"],
    "info": [],
    "chat": ["{path}"],
    "sweep": ["{path} train.lr=0.1,0.2", "digits train.lr=0.1,0.2 data.path={path}"],
    "bench": ["{path}", "digits data.path={path}"],
    "export": ["{path} --out new/model.onnx"],
    "trust": ["{path}"],
    "ingest": ["{path} --out new --workers 1"],
    "report": ["{path}", "{run} {path}"],
    "sample": ["{path} --out new/sample.txt"],
}


@pytest.fixture
def fault_of(recurra, tmp_path):
    """What is wrong with the refusal of a command line, or None."""

    def run(line, path):
        before = set(tmp_path.rglob("*"))
        try:
            status, output, errors = recurra(line)
        except Exception as error:
            error.add_note(f"recurra {line}")
            raise
        left = set(tmp_path.rglob("*")) - before
        message = errors[errors.find("recurra: ") :]  # Notices may come before it.
        is_clear = message.count("\n") == 1 and Path(path).name in message
        return None if (status, output, left) == (2, "", set()) and is_clear else (line, status, errors, left)

    return run


def test_every_command_has_a_row():
    assert LINES.keys() == get_command(app).commands.keys()


@pytest.mark.parametrize("line", [f"{name} {each}" for name, lines in LINES.items() for each in lines])
def test_a_command_refuses_useless_paths(line, fault_of, trained, tmp_path):
    if line.startswith("sweep"):
        pytest.importorskip("optuna")
    (tmp_path / "vacant").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    data = trained.recipe.data.path
    known = {"run": trained.path, "data": f"data.path={data}", "inputs": data / "t10k-images-idx3-ubyte"}
    faults = [fault_of(line.format(path=path, **known), path) for path in PATHS]
    assert not any(faults), "\n".join(map(str, filter(None, faults)))


def useless_data(folder, like):
    """Named as the task's own files are, so that each reaches the task's reader."""
    suffix = Path(like or "").suffix
    folder.mkdir()
    (folder / "vacant").mkdir()
    for name, content in {"empty": b"", "noise": NOISE}.items():
        (folder / f"{name}{suffix}").write_bytes(content)
    return [folder / f"absent{suffix}", *folder.iterdir()]


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("name", recipes.names())
def test_a_recipe_refuses_useless_data(name, fault_of, tmp_path_factory, tmp_path, monkeypatch, capsys):
    overrides, inputs = shrink(name, tmp_path_factory.mktemp("data"))
    recipe = resolve(name, overrides)
    kind = tasks.find(recipe.task)
    untrained = Run(RunFolder(tmp_path), kind(recipe, kind.describe(recipe, kind.read(recipe).train)))
    monkeypatch.setattr("recurra.load", lambda _: untrained)
    (tmp_path / "mine.yaml").write_text(to_yaml(recipe), encoding="utf-8")
    capsys.readouterr()

    data = useless_data(tmp_path / "data", recipe.data.path)
    is_generated = recipe.data.path is None  # It refuses the key, whatever its value.
    lines = [(f"train mine.yaml data.path={path}", "data.path" if is_generated else path) for path in data]
    lines += [(f"eval run {path}", path) for path in data]
    lines += [(f"predict run {path}", path) for path in useless_data(tmp_path / "inputs", inputs)]
    if recipe.task == "chars":  # It models the bytes of any file.
        lines = [(line, path) for line, path in lines if path.stem != "noise"]
    faults = [fault_of(line, path) for line, path in lines]
    assert not any(faults), "\n".join(map(str, filter(None, faults)))
