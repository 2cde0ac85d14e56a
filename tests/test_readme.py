import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_first_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[
        1
    ]
    names = {}
    exec(example, names)
    assert names["ys"].shape == (100, 8, 64)
    assert names["u"].weight.grad.any()
