import base64
import re
import shutil
from functools import partial
from xml.etree import ElementTree

import torch

from recurra.runs.folder import RunFolder
from recurra.runs.report import render_report
from recurra.tasks.classification import draw_confusion


def test_the_report_holds_everything_in_one_file(trained):
    page = (trained.path / "report.html").read_text(encoding="utf-8")
    assert re.findall(r"<figcaption>(.*?)<", page) == [
        "accuracy",
        "loss",
        "lr",
        "Confusion on validation data",
    ]
    for text in ("<strong>1.0000</strong>", "0.3333", "hidden_size: 8", torch.__version__):
        assert text in page
    for source in re.findall(r'(?:src|href)="(.*?)"', page):
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(svg).tag.endswith("svg")


def test_users_text_stays_text(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained.path, tmp_path / "<script>name"))
    classes = torch.tensor([0, 1])
    picture = partial(draw_confusion, predicted=classes, classes=classes, labels=["<script>", r"$\unknown{$"])
    page = render_report(folder, trained._task, trained.result, {'"><script>title': picture})
    assert "<script>" not in page
    assert "&lt;script&gt;name" in page
