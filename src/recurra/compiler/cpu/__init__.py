"""The CPU back end: programs as vectorised, threaded LLVM code."""
