"""Watching a run without changing it.

Callbacks write what they see into the run folder. Sinks and reports read those files, never the live run.
"""
