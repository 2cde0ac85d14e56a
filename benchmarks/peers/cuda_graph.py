"""The Python loop, forward and backward, captured once as a CUDA graph."""

import torch

from benchmarks.case import Case, UnsupportedError
from benchmarks.peers.plain import loop


def contender(case):
    if not case.xs.is_cuda:
        raise UnsupportedError("-")
    case = Case(case.name, case.shape, case.training, case.device, case.bfloat16)  # weights of its own
    w, graph, stream = case.cell.named(case.weights), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    run = case.timed(lambda: loop(case.cell, w, case.init, case.xs), waits=False)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # JAX has threads
        results = run()

    def replay(_kept=run):  # the graph reads the case's tensors
        graph.replay()
        torch.cuda.synchronize()
        return results

    return replay
