"""Finds out what a step does by running it once."""
