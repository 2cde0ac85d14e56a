"""Finds out what a step's Python reads and writes, by following the instructions that its thread executes."""
