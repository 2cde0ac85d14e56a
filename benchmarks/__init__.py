"""Speed and memory beside the peers. Run `python -m benchmarks.scan` or `python -m benchmarks.costs`."""
