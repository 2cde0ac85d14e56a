"""ONNX Runtime: its own RNN, GRU and LSTM operators, and `Scan` for any other cell."""

import io

import torch

from benchmarks.case import UnsupportedError
from benchmarks.cells import TorchOps
from benchmarks.peers.plain import native_layer


def contender(case):
    if case.training or case.bfloat16 or case.device != "cpu":
        raise UnsupportedError("-")
    import onnxruntime

    if case.cell.native:
        model = _export(native_layer(case), [case.xs])
        feed = {"in0": case.xs.numpy()}
    else:
        model = _scan_model(case)
        feed = {f"in{index}": tensor.numpy() for index, tensor in enumerate([case.xs, *case.init])}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    wanted = [model.graph.output[0].name]
    if case.mask is None:
        return lambda: session.run(wanted, feed)
    mask = case.mask.numpy()
    return lambda: [session.run(wanted, feed)[0] * mask]


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def _export(module, inputs):
    import onnx

    file = io.BytesIO()
    names = [f"in{index}" for index in range(len(inputs))]
    torch.onnx.export(module, tuple(inputs), file, input_names=names, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def _scan_model(case):
    from onnx import TensorProto, compose, helper

    cell, w = case.cell, case.cell.named(case.weights)

    def step(*state_and_p):
        return cell.update(TorchOps, w, state_and_p[:-1], state_and_p[-1])

    body = _export(_Function(step), [*case.init, cell.project(TorchOps, w, case.xs[0])]).graph
    body.node.append(helper.make_node("Identity", [body.output[0].name], ["y"]))
    body.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, case.init[0].shape))
    model = _export(_Function(lambda xs: cell.project(TorchOps, w, xs)), [case.xs])
    states = [f"in{index + 1}" for index in range(cell.states)]
    graph = model.graph
    graph.node.append(
        helper.make_node(
            "Scan",
            [*states, graph.output.pop().name],
            [*(f"final_{name}" for name in states), "ys"],
            body=compose.add_prefix_graph(body, "step/"),
            num_scan_inputs=1,
        )
    )
    graph.input.extend(
        helper.make_tensor_value_info(n, TensorProto.FLOAT, case.init[0].shape) for n in states
    )
    graph.output.append(helper.make_tensor_value_info("ys", TensorProto.FLOAT, case.incoming.shape))
    return model
