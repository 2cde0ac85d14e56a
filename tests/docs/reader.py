"""Does with a page's blocks what a reader would."""

import ast
import io
import re
import shlex
import sys
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import pytest

import recurra
from recurra import recipes
from recurra.cli import main
from recurra.runs import syntax
from recurra.runs.recipe import resolve
from tests.docs.files import provide


class Reader:
    def __init__(self):
        self.names, self.arrays = {"__name__": "__main__"}, {}

    def python(self, block):
        tree = ast.parse("\n" * block.line + block.text)  # So that a traceback shows the page's own line.
        nodes = list(ast.walk(tree))
        written = {node.value.value for node in nodes if _is_text_for_out(node)}
        for node in nodes:
            if _is_text(node) and node.value not in written:
                _provide_named(node.value)
        exec(compile(tree, str(block.page), "exec"), self.names)

    def shell(self, line):
        if array := re.fullmatch(r"(\w+)=\((.*)\)", line):
            self.arrays[f"${{{array[1]}[@]}}"] = shlex.split(array[2])
            return
        inside = re.sub(r"(?<=[\s=])/", "", line)  # An absolute path starts at the scratch folder.
        words = [
            each for word in shlex.split(inside, comments=True) for each in self.arrays.get(word, [word])
        ]
        if words[0] != "recurra":
            pytest.fail(f"cannot run `{line}`. If no test can, list it in NOT_RUN with the reason.")
        for before, word in pairwise(words):
            if before not in ("--out", ">"):
                _provide_named(word.rpartition("=")[2])
        source, target = _take_redirection(words, "<"), _take_redirection(words, ">")
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
            patch.setattr(sys, "stdin", io.StringIO(source.read_text(encoding="utf-8") if source else ""))
            with pytest.raises(SystemExit) as exit:
                main(words[1:])
        assert exit.value.code == 0, line
        if target:
            target.write_text(printed.getvalue(), encoding="utf-8")

    def yaml(self, block):
        """A whole recipe is trained. A part must suit `digits` or a recipe that its page names."""
        settings = syntax.parse_yaml(block.text, block.page.name)
        if "task" in settings:
            recurra.train(settings, progress=False)
            return
        part = {"model.layers": settings} if isinstance(settings, list) else settings
        page, faults = block.page.read_text(encoding="utf-8"), []
        for name in ["digits", *(name for name in recipes.names() if f"`{name}`" in page)]:
            try:
                resolve(name, part)
                return
            except recurra.InputError as error:
                faults.append(f"{name}: {error}")
        pytest.fail("\n".join(faults))


def _is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_text_for_out(node):
    return isinstance(node, ast.keyword) and node.arg == "out" and _is_text(node.value)


def _provide_named(value):
    provide(value.partition(":")[0])  # As in cells.py:Name.


def _take_redirection(words, sign):
    if sign not in words:
        return None
    at = words.index(sign)
    _, file = words.pop(at), words.pop(at)
    return Path(file)
