"""The shipped recipes. The first line of each file is a comment that sums it up."""

from importlib.resources import files

from recurra.errors import InputError, suggest


def names() -> list[str]:
    found = (file.name for file in files(__name__).iterdir())
    return sorted(name.removesuffix(".yaml") for name in found if name.endswith(".yaml"))


def text(name: str) -> str:
    if name not in names():
        raise InputError(f"there is no recipe {name!r}. {suggest(name, names())}")
    return (files(__name__) / f"{name}.yaml").read_text(encoding="utf-8")


def summary(name: str) -> str:
    return text(name).partition("\n")[0].removeprefix("# ")
