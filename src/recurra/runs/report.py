"""One self-contained page for a run: results, curves, the task's pictures, recipe and platform."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from recurra.runs import machine
from recurra.runs.display import format_score
from recurra.runs.folder import RunFolder
from recurra.runs.recipe import to_yaml
from recurra.tasks.base import Picture, Task
from recurra.training import Record
from recurra.training.journal import Journal, scores_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 1000
COLOURS = {"train": "#94a3b8", "valid": "#2563eb"}
STYLE: Any = {
    "text.parse_math": False,  # A label such as "$5 to $9" stays text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}

Points = list[tuple[int, float]]


def render_report(
    folder: RunFolder, task: Task, result: dict[str, Any], pictures: Mapping[str, Picture]
) -> str:
    curves = _curves(Journal(folder.metrics).read())
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("recurra.runs", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["score"] = format_score
    return templates.get_template("report.html.jinja").render(
        name=folder.path.resolve().name,
        task=task.recipe.task,
        parameters=sum(weight.numel() for weight in task.model.parameters()),
        result=result,
        curves={title: _embed(picture, height=3.0) for title, picture in curves.items()},
        pictures={title: _embed(picture, height=4.4) for title, picture in pictures.items()},
        recipe=to_yaml(task.recipe),
        machine=machine.describe(),
    )


def _curves(records: list[Record]) -> dict[str, Picture]:
    """A picture for each score of each stage: the stages' losses need not be comparable."""
    several_stages = len({record["stage"] for record in records}) > 1
    lines: dict[str, dict[str, Points]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, value in scores_of(record).items():
            if record["split"] in COLOURS and value is not None:
                title = f"{record['stage']}: {name}" if several_stages else name
                lines[title][record["split"]].append((record["step"], value))
    return {title: partial(_draw_curve, lines=lines[title]) for title in sorted(lines)}


def _draw_curve(figure: "Figure", lines: Mapping[str, Points]) -> None:
    axes = figure.subplots()
    for split, points in lines.items():
        bins = np.array_split(np.array(points), min(len(points), MAX_POINTS))
        steps, values = np.array([members.mean(axis=0) for members in bins]).T
        axes.plot(steps, values, "o-" if len(points) < 30 else "-", c=COLOURS[split], ms=3, label=split)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)


def _embed(picture: Picture, height: float) -> str:
    """An SVG as the address of an image, where nothing in it can run."""
    import matplotlib
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5.2, height), layout="constrained")
        picture(figure)
        figure.savefig(svg, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
