import os

import torch

from recurra.runs import machine


def test_a_field_that_cannot_be_read_spoils_no_other(monkeypatch, tmp_path):
    before = machine.describe()
    monkeypatch.setattr(machine, "_FIRST_CORE", tmp_path)
    monkeypatch.delattr(os, "sysconf", raising=False)
    after = machine.describe()
    assert {name for name in before if before[name] != after[name]} <= {"L2 cache", "memory", "cpu clock"}
    assert after["L2 cache"] == after["memory"] == "unknown"
    assert (after["torch"], after["cores"]) == (torch.__version__, str(os.cpu_count()))
