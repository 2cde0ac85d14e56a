"""The other ways to run a cell, each in its best ordinary form: the input's product is outside the loop."""

from benchmarks.peers import compiled, cuda_graph, jax_scan, onnx_runtime, plain

PEERS = {
    "torch.nn": plain.native,
    "eager": plain.eager,
    "cuda-graph": cuda_graph.contender,
    "jax": jax_scan.contender,
    "torchscript": plain.scripted,
    "compile-scan": compiled.scanned,
    "compile-loop": compiled.unrolled,
    "onnxruntime": onnx_runtime.contender,
}
