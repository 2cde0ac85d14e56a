"""The README's speed chart."""

from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from benchmarks.conditions import DEFAULT, KEPT

BARS = {DEFAULT: ("Default allocator", "#9cc3e6", 0.2), KEPT: ("Freed memory kept", "#f0c987", -0.2)}


def draw(rows, peers, path):
    """`rows` holds the timings of training, by cell and shape."""

    def speed_ups(cell, condition):
        return [timings.speed_up(condition) for (name, _), timings in rows.items() if name == cell]

    cells = sorted({cell for cell, _ in rows}, key=lambda cell: geometric_mean(speed_ups(cell, DEFAULT)))
    means = {condition: [geometric_mean(speed_ups(cell, condition)) for cell in cells] for condition in BARS}
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes, handles = figure.subplots(), []
    for condition, (label, colour, shift) in BARS.items():
        places = [place + shift for place in range(len(cells))]
        handles.append(axes.barh(places, means[condition], 0.4, color=colour, label=label))
        dots = [(x, y) for y, cell in zip(places, cells, strict=True) for x in speed_ups(cell, condition)]
        shapes = axes.scatter(*zip(*dots, strict=True), s=8, color="#17406b", zorder=3, label="One shape")
    peer = axes.axvline(1, color="#b3412f", linewidth=1, label="The fastest peer")
    axes.set_yticks(range(len(cells)), cells)
    pairs = [f"{default:.1f}× / {kept:.1f}×" for default, kept in zip(*means.values(), strict=True)]
    axes.secondary_yaxis("right").set_ticks(range(len(cells)), pairs)
    axes.set_title("Forward plus backward in float32 on a CPU, geometric means", loc="left")
    axes.set_xlabel(f"Speed-up over the fastest of {peers}")
    axes.xaxis.set_major_formatter("{x:g}×")
    figure.legend(handles=[*handles, shapes, peer], loc="outside lower center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "recurra"}):  # The same times then give the same file.
        figure.savefig(path, metadata={"Date": None, "Creator": None})
