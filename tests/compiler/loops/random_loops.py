"""Writes the source of random programs, each with one time loop.

Shapes: the inputs `x` and `z` are [T, B, H]. A step reads `u` and updates `h` and `c`, all [B, H], or [H] in
a program without a batch. `OWNER` is the object that keeps attributes, and `NET` the module with the weights.
"""

import ast
import random
from collections import Counter
from dataclasses import dataclass
from textwrap import indent

ROWS, WIDTH = 3, 4

# The loop's header, and how it gets `u`: None where it indexes with one of READS.
ITERABLES = {
    "range": ("t in range(T)", None),
    "range from 1": ("t in range(1, T)", None),
    "range within": ("t in range(2, len(x) - 1)", None),
    "reversed range": ("t in reversed(range(T))", None),
    "reversed by step": ("t in range(T - 1, -1, -1)", None),
    "tensor": ("row in x", "row"),
    "unbind": ("row in x_second.unbind(1)", "row"),
    "split": ("row in x.split(1)", "row.squeeze(0)"),
    "zip": ("row, other in zip(x, z)", "row * other"),
    "enumerate": ("t, row in enumerate(x)", "row"),
    "enumerate zip": ("t, (row, other) in enumerate(zip(x.unbind(0), z))", "row - other"),
}
READS = ["x[t]", "x_second[:, t]", "x_inner[..., t, :]", "x[t] - z[t - 1]", 'data["z"][t] + data["x"][t]']
USES_OF_T = {
    "none": "",
    "time": "u = u + t * dt",
    "remainder": "u = u * (t % 3)",
    "every third": "if t % 3 == 0:\n    u = -u",
    "first step": "if t == 0:\n    u = 2 * u",
    "shared grid": "u = u * grid[t]",
}

# From [B, H] to the layout in which the state is kept, and back.
LAYOUTS = {
    "batch first": ("{}", "{}"),
    "batch last": ("{}.T", "{}.T"),
    "batch second": ("{}.unsqueeze(0)", "{}.squeeze(0)"),
    "no batch": ("{}", "{}"),
}
# Before the loop; the two members; and the write.
STATES = {
    "locals": ("a, b = {0}, {1}", ("a", "b"), "a, b = {0}, {1}"),
    "attributes": ("OWNER.a, OWNER.b = {0}, {1}", ("OWNER.a", "OWNER.b"), "OWNER.a = {0}\nOWNER.b = {1}"),
    "buffers": (  # these also carry from one call to the next
        "NET.p, NET.q = NET.p.detach() + {0}, NET.q.detach() + {1}",
        ("NET.p", "NET.q"),
        "NET.p = {0}\nNET.q = {1}",
    ),
    "tuple": ("state = ({0}, {1})", ("state[0]", "state[1]"), "state = ({0}, {1})"),
    "named tuple": ("state = Pair({0}, {1})", ("state.h", "state.c"), "state = Pair(h={0}, c={1})"),
    "dataclass": ("state = Record({0}, {1})", ("state.h", "state.c"), "state = Record({0}, {1})"),
    "dataclass in place": ("state = Record({0}, {1})", ("state.h", "state.c"), "state.h, state.c = {0}, {1}"),
    "dict": ("state = dict(h={0}, c={1})", ('state["h"]', 'state["c"]'), 'state = {{"h": {0}, "c": {1}}}'),
    "dict in place": (
        "state = dict(h={0}, c={1})",
        ('state["h"]', 'state["c"]'),
        'state["h"] = {0}\nstate["c"] = {1}',
    ),
    "None at first": ("state = None", ("state[0]", "state[1]"), "state = ({0}, {1})"),
}
# Before the loop, and in it.
BODIES = {
    "elementwise": ("", "c = 0.8 * c + u * NET.gain\nh = torch.tanh(c - h)"),
    "gated": ("", "gate = torch.sigmoid(NET.mix(h) + u)\nc = gate * c + (1 - gate) * u\nh = torch.tanh(c)"),
    "cell": ("", "h, c = NET.cell(u, (h, c))"),
    "layers": ("", "for layer in NET.layers:\n    u = torch.tanh(layer(u) + h)\nh, c = u, 0.5 * c + h"),
    "layers with states": (
        "hidden = [zero, zero]",
        "for i, layer in enumerate(NET.layers):\n    u = hidden[i] = torch.tanh(layer(u) + hidden[i])\n"
        "h, c = u + 0.5 * c, h",
    ),
    "one-step LSTM": ("", "_, (h, c) = NET.lstm(u[None], (h[None], c[None]))\nh, c = h[0], c[0]"),
    "one-step GRU": ("", "top, _ = NET.gru(u.unsqueeze(0), h.unsqueeze(0))\nh, c = top[0] + 0.1 * c, h"),
    "mean of the batch": ("", "c = 0.5 * c + h.mean(0)\nh = torch.tanh(NET.mix(u) + c - c.mean())"),
    "softmax of the batch": ("", "c = torch.softmax(h + u, 0) + 0.5 * c\nh = torch.tanh(NET.mix(c))"),
    "scratch attribute": ("", "OWNER.drive = NET.mix(u)\nh, c = torch.tanh(OWNER.drive + c), h"),
}
# Before the loop, in it, after it, and a read of the previous output.
OUTPUTS = {
    "stack": ("outs = []", "outs.append(y)", "out = torch.stack(outs, 1)", "if outs:\n    u = u + outs[-1]"),
    "cat": ("outs = [zero[None]]", "outs.append(y[None])", "out = torch.cat(outs)", "u = u + outs[-1][0]"),
    "list +=": ("outs = [zero]", "outs += [y]", "out = torch.stack(outs)", "u = u - outs[-1]"),
    "out[t]": ("out = torch.zeros_like(x)", "out[t] = y", "", "u = u + 0.5 * out[t - 1]"),
    "out[:, t]": ("out = x.new_zeros(x_second.shape)", "out[:, t] = y", "", "u = u + 0.5 * out[:, t - 1]"),
    "sum in place": ("out = torch.zeros_like(zero)", "out += y", "", None),
    "sum from 0": ("out = 0", "out += y.square().mean()", "", None),
    "last only": ("", "", "out = 2 * y", None),
}
PLACES = ["forward", "method", "helper function", "helper object", "function", "decorated function"]

# Before the loop, and at the end of its body. These need not fuse, but must still give the plain results.
OBSTACLES = {
    "break on a value": ("level = 0", "level = level + y.abs().mean() + 1\nif level > 7:\n    break"),
    "branch on a value": ("ups = 0", "if y.sum() > 0:\n    ups += 1"),
    "print": ("", 'print(f"{y.sum().item():.4f}")'),
    "aliased tensor": ("total = zero.clone()\nalias = total[:1]", "total += y\ny = y + alias"),
    "aliased list": ("seen = []\nalias = seen", "seen.append(y)\ny = y * len(alias)"),
    "write to the input": ("x = x.detach().clone()", "x[-1] += y.detach()"),
    "growing state": ("history = zero[None]", "history = torch.cat([history, y[None]])\ny = history.mean(0)"),
    "global list": ("", "LOG.append(len(LOG))"),
    "Python iterator": ("numbers = iter(range(99))", "y = y * next(numbers)"),
    "caught error": ("misses = 0", "try:\n    y = y @ x.new_ones(7)\nexcept RuntimeError:\n    misses += 1"),
    "no source": ("", ""),
}

HEAD = f"""\
from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn

Pair = namedtuple("Pair", "h c")
LOG = []

@dataclass
class Record:
    h: torch.Tensor
    c: torch.Tensor

class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        H = {WIDTH}
        self.gain, self.start = nn.Parameter(torch.randn(H)), nn.Parameter(torch.randn(H))
        self.mix, self.layers = nn.Linear(H, H), nn.ModuleList([nn.Linear(H, H), nn.Linear(H, H)])
        self.cell, self.lstm, self.gru = nn.LSTMCell(H, H), nn.LSTM(H, H), nn.GRU(H, H)
        self.register_buffer("p", torch.zeros(()))
        self.register_buffer("q", torch.zeros(()))
"""
PREAMBLE = """\
T, dt = x.shape[0], 0.1
x_second, x_inner = x.movedim(0, 1).contiguous(), x.movedim(0, -2)
data, grid = {"x": x, "z": z}, torch.linspace(0, 1, T, dtype=x.dtype)
zero = torch.zeros_like(x[0])"""


@dataclass(frozen=True)
class Program:
    """`source` defines `Model`, and `run(model, x, z)` if `is_function`. It needs a global `decorate`."""

    source: str
    loop_line: int
    forms: dict[str, str]

    @property
    def is_function(self):
        return self.forms["place"] in ("function", "decorated function")


def random_programs(count, seed):
    """Every fourth has an obstacle. Each choice takes a least used form, so few programs cover them all."""
    generator, uses = random.Random(seed), {False: Counter(), True: Counter()}
    return [_program(_forms(generator, uses[i % 4 == 3], i % 4 == 3)) for i in range(count)]


def _forms(generator, uses, has_obstacle):
    forms = {}

    def choose(kind, options):
        forms[kind] = min(options, key=lambda option: (uses[kind, option], generator.random()))
        uses[kind, forms[kind]] += 1
        return forms[kind]

    obstacle = choose("obstacle", OBSTACLES) if has_obstacle else None
    header, element = ITERABLES[
        choose("iterable", ["range"] if obstacle == "write to the input" else ITERABLES)
    ]
    has_t = header.startswith(("t ", "t,"))
    if element is None:
        choose("read", READS[:1] if obstacle == "write to the input" else READS)
    if has_t:
        choose("t", USES_OF_T)
    output = choose("output", [name for name in OUTPUTS if has_t or not name.startswith("out[")])
    if OUTPUTS[output][3] and not forms["iterable"].startswith("reversed"):
        choose(f"feedback from {output}", ["yes", "no"])
    for kind, options in {"layout": LAYOUTS, "state": STATES, "body": BODIES, "place": PLACES}.items():
        choose(kind, options)
    return forms


def _program(forms):
    header, element = ITERABLES[forms["iterable"]]
    store, load = (form.format for form in LAYOUTS[forms["layout"]])
    start, members, write = STATES[forms["state"]]
    first = store("(zero + NET.start)"), store("zero")
    prepare_body, update = BODIES[forms["body"]]
    prepare_output, emit, collect, feedback = OUTPUTS[forms["output"]]
    prepare_obstacle, obstacle = OBSTACLES.get(forms.get("obstacle"), ("", ""))
    body = _lines(
        f"u = {element or forms['read']}",
        USES_OF_T[forms.get("t", "none")],
        forms.get(f"feedback from {forms['output']}") == "yes" and feedback,
        forms["state"] == "None at first" and "if state is None:\n    " + write.format(*first),
        f"h, c = {load(members[0])}, {load(members[1])}",
        update,
        write.format(store("h"), store("c")),
        "y = torch.sin(h + c)",
        obstacle,
        emit,
    )
    code = _lines(
        forms["layout"] == "no batch" and "x, z = x[:, 0], z[:, 0]",
        PREAMBLE,
        start.format(*first),
        prepare_body,
        prepare_output,
        prepare_obstacle,
        f"for {header}:\n{_indented(body)}",
        collect,
    )
    nodes = ast.walk(ast.parse(code))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    code += f"\nreturn dict({', '.join(f'{name}={name}' for name in sorted(names))})"
    source = f"{HEAD}\n{_placed(code, forms['place'])}\n"
    return Program(source, source[: source.index(f"for {header}:")].count("\n") + 1, forms)


def _placed(code, place):
    def define(signature, net, owner):
        return f"def {signature}:\n" + _indented(code.replace("NET", net).replace("OWNER", owner))

    def model(*members):
        return "class Model(Weights):\n" + _indented(_lines(*members))

    def forward(call):
        return f"def forward(self, x, z):\n    return {call}"

    function = define("run(net, x, z)", "net", "net")
    match place:
        case "forward":
            return model(define("forward(self, x, z)", "self", "self"))
        case "method":
            return model(forward("self.unroll(x, z)"), define("unroll(self, x, z)", "self", "self"))
        case "helper function":
            return _lines(function, model(forward("run(self, x, z)")))
        case "helper object":
            helper = "class Helper:\n" + _indented(define("unroll(self, net, x, z)", "net", "self"))
            create = "def __init__(self):\n    super().__init__()\n    self.helper = Helper()"
            return _lines(helper, model(create, forward("self.helper.unroll(self, x, z)")))
        case _:
            return _lines(place == "decorated function" and "@decorate", function, "Model = Weights")


def _lines(*parts):
    return "\n".join(filter(None, parts))


def _indented(code):
    return indent(code, "    ")
