"""Event files in `RUN/tensorboard`.

They are written record by record: torch's `SummaryWriter` has a queue that blocks, and makes a graph only by
tracing the model with TorchScript, which unrolls every scan.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from recurra.runs.monitoring import tally
from recurra.runs.monitoring.curves import Point
from recurra.runs.monitoring.feed import Sink, When

_INPUT = "(input)"


class TensorBoardSink(Sink):
    name = "TensorBoard"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def open(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        for earlier in self._folder.glob("events.out.tfevents.*.recurra"):
            earlier.write_bytes(b"")  # Were it removed, a running TensorBoard would never move on.
        with (self._folder / f"events.out.tfevents.{time.time_ns()}.recurra").open("wb") as file:
            self._writer = RecordWriter(file)
            start = When(0, time.time())
            self._write(start, file_version="brain.Event:2")
            # A TensorBoard that is already running then forgets the earlier file.
            self._write(start, session_log=SessionLog(status=SessionLog.START))
            yield

    def scalar(self, point: Point, when: When) -> None:
        self._summarise(when, tag=f"{point.chart}/{point.line}", simple_value=point.value)

    def text(self, title: str, markup: str, when: When) -> None:
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        self._summarise(when, tag=title, metadata=metadata, tensor=make_tensor_proto(markup.encode()))

    def image(self, title: str, png: bytes, width: int, height: int, when: When) -> None:
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
        self._summarise(when, tag=title, image=image)

    def histogram(self, kind: str, name: str, tensor: dict[str, Any], when: When) -> None:
        counts, centres = tensor["counts"], tally.centres(tensor)
        histogram = HistogramProto(
            min=tensor["range"][0],
            max=tensor["range"][1],
            num=sum(counts),
            sum=centres @ counts,
            sum_squares=centres**2 @ counts,
            bucket_limit=tally.edges(tensor)[1:],
            bucket=counts,
        )
        self._summarise(when, tag=f"{kind}/{name}", histo=histogram)

    def graph(self, layers: dict[str, dict[str, Any]], when: When) -> None:
        graph = GraphDef()
        graph.versions.producer = 22  # As in the graphs that torch writes.
        graph.node.add(name=_INPUT, op="Placeholder")
        for name, layer in layers.items():
            inputs = [_node_name(source) for source in layer["inputs"]] or [_INPUT]
            node = graph.node.add(name=_node_name(name), op=layer["type"], input=inputs)
            shape = node.attr["_output_shapes"].list.shape.add()
            for size in layer["shape"] or ():
                shape.dim.add(size=size)
        self._write(when, graph_def=graph.SerializeToString())

    def flush(self) -> Iterator[None]:
        self._writer.flush()
        yield

    def _summarise(self, when: When, **value: Any) -> None:
        self._write(when, summary=Summary(value=[Summary.Value(**value)]))

    def _write(self, when: When, **content: Any) -> None:
        self._writer.write(Event(wall_time=when.time, step=when.step, **content).SerializeToString())


def _node_name(layer: str) -> str:
    """The viewer nests nodes by slashes, and reads a colon as the number of an output."""
    return layer.replace(":", "_").replace(".", "/")
