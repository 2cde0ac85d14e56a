"""The GPU back end: stages as Triton kernels and cuBLAS products."""
