"""Measures every table of docs/performance.md and the README, and writes them in place."""
