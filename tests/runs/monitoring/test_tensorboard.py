import html
import io
import re
import sys

import pytest
from PIL import Image
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE as EVERYTHING,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recurra
from tests.fitting import KillAt, Killed, outcome
from tests.runs.monitoring.watched import MARKUP, fit, label_with_markup

pytestmark = pytest.mark.usefixtures("no_report")


def read(run):
    return EventAccumulator(str(run / "tensorboard"), EVERYTHING).Reload()


def assert_has_every_record(events, run):
    for split in ("train", "valid"):
        records = [record for record in run.metrics if record["split"] == split]
        shown = events.Scalars(f"loss/{split}")
        assert [each.step for each in shown] == [record["step"] for record in records]
        assert [each.value for each in shown] == pytest.approx([record["loss"] for record in records])


def test_tensorboard_reads_everything(tiny, tmp_path, monkeypatch):
    label_with_markup(monkeypatch)
    watch = {"train.log": {"tensorboard": True, "layers_every": 5, "samples": 3}}
    run = recurra.train("digits", tiny | watch, out=tmp_path / "run", progress=False)
    events = read(run.path)

    assert_has_every_record(events, run)
    assert events.Scalars("auc/test")[0].value == pytest.approx(run.result["test"]["auc"])
    assert [each.step for each in events.Scalars("ratio/classifier.readout.weight")] == [1, 5, 10, 15]

    sheets = events.Images("samples")
    assert [sheet.step for sheet in sheets] == [5, 10, 15]
    assert Image.open(io.BytesIO(sheets[0].encoded_image_string)).size == (3 * 96 + 2 * 4, 72)

    for tag, count in {"weight": 24, "gradient": 24}.items():
        assert events.Histograms(f"{tag}/classifier.readout.weight")[0].histogram_value.num == count
    assert -1 <= events.Histograms("activation/classifier.backbone")[0].histogram_value.min < 0
    assert events.Histograms("input_gradient/classifier.readout")

    assert {node.name: (node.op, *node.input) for node in events.Graph().node} == {
        "(input)": ("Placeholder",),
        "sequence": ("PixelSequence", "(input)"),
        "classifier/backbone": ("Recurrent", "sequence"),
        "classifier/readout": ("Linear", "classifier/backbone"),
    }

    texts = {tag: events.Tensors(tag)[-1].tensor_proto.string_val[0] for tag in events.Tags()["tensors"]}
    assert (
        texts.keys()
        == events.PluginTagToContent("text").keys()
        == {"model", "platform", "recipe", "predictions"}
    )
    for render in (plugin_util.markdown_to_safe_html, plugin_util.safe_html):  # The viewer offers both.
        page = render(texts["predictions"])
        assert re.findall("<.*?>", page) == ["<pre>", "</pre>"]
        assert MARKUP in html.unescape(page)


def test_a_resumed_run_shows_each_step_once_from_the_first(tmp_path):
    with pytest.raises(Killed):
        fit(tmp_path / "run", checkpoint_every=3, callbacks=[KillAt(2)])
    with pytest.raises(Killed):
        fit(
            tmp_path / "run",
            checkpoint_every=3,
            callbacks=[KillAt(6)],
            resume=True,
            log={"tensorboard": True},
        )
    running = read(tmp_path / "run")
    assert running.Scalars("loss/train")[-1].step == 5
    run = fit(tmp_path / "run", resume=True, lr=0.1, log={"tensorboard": True})
    assert_has_every_record(read(run.path), run)
    assert_has_every_record(running.Reload(), run)


def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path, caplog):
    with pytest.raises(Killed):
        fit(tmp_path / "run", callbacks=[KillAt(1)])
    (tmp_path / "run" / "tensorboard").touch()
    run = fit(tmp_path / "run", resume=True, log={"tensorboard": True})
    assert outcome(run.path) == outcome(fit(tmp_path / "plain").path)
    assert caplog.text.count("TensorBoard is not being updated") == 1


def test_without_the_extra_one_line_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(recurra.InputError, match=r"^[^\n]*pip install 'recurra\[tensorboard\]'$"):
        fit(tmp_path / "run", log={"tensorboard": True})
    assert not (tmp_path / "run").exists()
