"""Small ragged series whose class and slope can be seen at a glance."""

import numpy as np
import pandas as pd

TINY = {
    "model.hidden_size": 8,
    "model.filters": 8,
    "train.batch_size": 8,
    "train.epochs": 3,
    "train.epoch_steps": 3,
}


def ramps(count=24, seed=0):
    """A list of [T, 2], and the slopes of their first channel, which rise and fall in turn."""
    random = np.random.RandomState(seed)
    slopes = random.uniform(0.5, 1.5, count).round(2) * np.resize([1, -1], count)
    steps = [np.arange(length) for length in random.randint(5, 10, count)]
    series = [
        np.stack([slope * t, random.randn(len(t))], 1).round(3)
        for slope, t in zip(slopes, steps, strict=True)
    ]
    return series, slopes


def directions(slopes):
    return np.where(slopes > 0, "up", "down")


def write_ts(path, series, targets):
    tag = (
        "@targetLabel true"
        if targets.dtype.kind == "f"
        else f"@classLabel true {' '.join(map(str, sorted(set(targets))))}"
    )
    channels = [":".join(",".join(map(str, channel)) for channel in each.T) for each in series]
    lines = [f"{values}:{target}" for values, target in zip(channels, targets, strict=True)]
    path.write_text("\n".join(["@problemName Ramps", "@univariate false", tag, "@data", *lines, ""]))
    return path


def long_frame(series, **targets):
    parts = [
        pd.DataFrame(
            {"run": f"r{row:02}", "time": range(len(each)), "height": each[:, 0], "hum": each[:, 1]}
        ).assign(**{name: values[row] for name, values in targets.items()})
        for row, each in enumerate(series)
    ]
    return pd.concat(parts, ignore_index=True)
