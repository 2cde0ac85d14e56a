"""Compiles the `for` loops that a call reaches, in code that was not written for `scan`."""
