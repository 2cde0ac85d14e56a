"""Draws the README's speed chart from the training table of docs/performance.md. It times nothing."""

import re
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def speed_ups():
    """By cell, its speed-up at each shape."""
    section = re.search(r"(?ms)^## Training$(.*?)^## ", (DOCS / "performance.md").read_text("utf-8"))[1]
    found = {}
    for cell, speed_up in re.findall(r"(?m)^\| (\w+) \|.* ([\d.]+)× \|", section):
        found.setdefault(cell, []).append(float(speed_up))
    return found


def main():
    cells = dict(sorted(speed_ups().items(), key=lambda item: geometric_mean(item[1])))
    means = [geometric_mean(cases) for cases in cells.values()]
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(cells), means, color="#9cc3e6", label="Geometric mean")
    dots = [(case, row) for row, cases in enumerate(cells.values()) for case in cases]
    shapes = axes.scatter(*zip(*dots, strict=True), s=14, color="#17406b", zorder=3, label="One shape")
    peer = axes.axvline(1, color="#b3412f", linewidth=1, label="The fastest peer")
    axes.secondary_yaxis("right").set_ticks(range(len(means)), [f"{mean:.1f}×" for mean in means])
    axes.set_title("Forward plus backward in float32, on two CPU cores", loc="left")
    axes.set_xlabel("Speed-up over the fastest of torch.nn, JAX, TorchScript and torch.compile")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.legend(handles=[bars, shapes, peer], loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "recurra"}):  # The same table then gives the same file.
        figure.savefig(DOCS / "pictures" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
