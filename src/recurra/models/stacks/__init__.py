"""Stacks of layers that are pretrained one at a time."""
