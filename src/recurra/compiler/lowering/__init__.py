"""From recorded ATen calls on whole batches to a graph for one row."""
