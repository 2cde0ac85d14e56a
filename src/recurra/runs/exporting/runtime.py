"""torch's ONNX exporter and ONNX Runtime. Importing this needs the `export` extra."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import ir
from onnxscript import opset18 as op
from torch import Tensor

from recurra.compiler.exporting import diverted
from recurra.errors import RunError
from recurra.runs.exporting.forms import Traceable
from recurra.runs.exporting.operators import run_scan

OPSET = 18
FIXED_SIZE = (
    "the model's code turns a free length or batch into a constant. Write x.shape[0] in place of len(x), "
    "and recurra.scan in place of a Python loop over steps."
)
AXIS_NAMES = {"T": "time", "B": "batch"}


def convert(call: Traceable, metadata: Mapping[str, str]) -> bytes:
    free = [{at: AXIS_NAMES[axis] for at, axis in enumerate(axes) if axis != "."} for axes in call.axes]
    dynamic = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free)
    with _quiet():
        with _explained("torch cannot trace the model with a free length and batch"), diverted(run_scan):
            traced = torch.export.export(
                call.module, tuple(call.example), dynamic_shapes=(dynamic,), strict=False
            )
        with _explained("torch cannot convert the model to ONNX"):
            program = torch.onnx.export(
                traced,
                dynamo=True,
                verbose=False,
                opset_version=OPSET,
                input_names=call.inputs,
                output_names=call.outputs,
                dynamic_shapes=tuple(free),
                custom_translation_table={torch.ops.aten.where.self: _where},
            )
            assert program is not None
            ClearMetadataAndDocStringPass()(program.model)  # Each node names the source file that made it.
            program.model.metadata_props.update(metadata)
            return program.model_proto.SerializeToString()


def _where(condition: Any, self: Any, other: Any) -> Any:
    """ONNX Runtime has no Where for booleans. Older torch matches these parameters to ATen's by name."""
    if self.dtype == other.dtype == ir.DataType.BOOL:
        return op.Or(op.And(condition, self), op.And(op.Not(condition), other))
    return op.Where(condition, self, other)


class Session:
    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised as well.
        options.intra_op_num_threads = 1
        with _explained("ONNX Runtime cannot load the model"):
            self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with _explained("ONNX Runtime fails at another length or batch size"):
            feed = {port.name: x.numpy() for port, x in zip(self.session.get_inputs(), inputs, strict=True)}
            return [torch.from_numpy(result) for result in self.session.run(None, feed)]

    def describe(self) -> tuple[dict[str, str], dict[str, str]]:
        return _ports(self.session.get_inputs()), _ports(self.session.get_outputs())


def _ports(ports: Sequence[Any]) -> dict[str, str]:
    names = {"float": "float32", "double": "float64"}
    types = (port.type.removeprefix("tensor(").removesuffix(")") for port in ports)
    return {
        port.name: f"{names.get(kind, kind)} [{', '.join(map(str, port.shape))}]"
        for port, kind in zip(ports, types, strict=True)
    }


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """These libraries raise many types, with pages of advice. The first cause's first lines say enough."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        summary = " ".join(line.strip() for line in str(cause).strip().splitlines()[:2])[:400]
        if "specialized it to be a constant" in str(cause):
            raise RunError(f"nothing was written: {FIXED_SIZE}") from error
        raise RunError(f"nothing was written: {what}. {type(cause).__name__}: {summary}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notices concern its own internals. The check says whether the file is right."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
