"""Whole networks: mathematics only, one family a file."""
