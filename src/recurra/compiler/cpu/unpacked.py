"""Products that read the weight where it lies, for calls with too few items to repay packing it.

Each routine is `(lefts, outs, count, weight, stride, k, first, end)`, and sets the columns from `first` to
`end` of outs[j] = lefts[j] @ weight, for `count` rows. A few lines of the weight, `stride` bytes apart, stay
in cache while all rows pass them.
"""

import contextlib
from collections.abc import Iterator

from recurra.compiler.cpu.ir import I64, PTR, Module, Operand, Type, Value, Variable

_PARAMETERS = PTR, PTR, I64, PTR, I64, I64, I64, I64
_LINES = 8
_TILE_ROWS = 3  # with half of the lines, they fill 16 registers
_Rows = tuple[Operand, Value, int]  # the first, the end and the height of a tile


def define_dots(module: Module, vector: Type) -> None:
    """For a weight that is dense along k: a dot product for each column."""
    f = module.define("dots", *_PARAMETERS)
    lefts, outs, count, weight, stride, k, first, end = f.parameters
    with f.range(first, end, _LINES) as start:
        for rows, lines in _tiles(count):
            with (
                _tile(lefts, outs, rows) as (sources, targets),
                f.range(start, (start + _LINES).at_most(end), lines) as column,
            ):
                columns = [weight + (column + at).at_most(end - 1) * stride for at in range(lines)]
                sums = [[Variable(f.constant(vector, 0)) for _ in columns] for _ in sources]
                for offset, mask in _sweep(f.integer(0), k, vector):
                    factors = [(source + offset).load(vector, mask) for source in sources]
                    for at, line in enumerate(columns):
                        right = (line + offset).load(vector, mask)
                        for factor, row in zip(factors, sums, strict=True):
                            row[at].set(factor.intrinsic("fmuladd", right, row[at].get()))
                totals = [sum_each([total.get() for total in row]) for row in sums]
                is_whole = end - column > lines - 1
                for case, mask in ((is_whole, None), (is_whole ^ 1, f.first_lanes(end - column, lines))):
                    with f.when(case):
                        for target, total in zip(targets, totals, strict=True):
                            (target + column * (vector.bits // 8)).store(total, mask)


def define_axpys(module: Module, vector: Type) -> None:
    """For a weight that is dense along n: a sum of its scaled rows."""
    f = module.define("axpys", *_PARAMETERS)
    lefts, outs, count, weight, stride, k, first, end = f.parameters
    size, whole = vector.bits // 8, k & -_LINES

    def add(rows: _Rows, top: Value, bottom: Value, lines: int) -> None:
        with _tile(lefts, outs, rows) as (sources, targets), f.range(top, bottom, lines) as line:
            places = [line + at for at in range(lines)]
            factors = [
                [(source + at * size).load(Type(vector.element)).splat(vector.lanes) for source in sources]
                for at in places
            ]
            for offset, mask in _sweep(first, end, vector):
                totals = [(target + offset).load(vector, mask) for target in targets]
                for at, column in zip(places, factors, strict=True):
                    right = (weight + at * stride + offset).load(vector, mask)
                    totals = [x.intrinsic("fmuladd", right, t) for x, t in zip(column, totals, strict=True)]
                for target, total in zip(targets, totals, strict=True):
                    (target + offset).store(total, mask)

    with f.range(0, count) as row:
        f.clear((outs + row * 8).load(PTR) + first * size, (end - first) * size)
    with f.range(0, whole, _LINES) as top:
        for rows, lines in _tiles(count):
            add(rows, top, top + _LINES, lines)
    add((0, count, 1), whole, k, 1)


def _tiles(count: Value) -> list[tuple[_Rows, int]]:
    """The rows that take full tiles and the rest, each with the lines that a tile takes at a time."""
    whole = count / _TILE_ROWS * _TILE_ROWS
    return [((0, whole, _TILE_ROWS), _LINES // 2), ((whole, count, 1), _LINES)]


@contextlib.contextmanager
def _tile(lefts: Value, outs: Value, rows: _Rows) -> Iterator[list[list[Value]]]:
    """Loops over tiles: the addresses of their rows, on the left side and in the result."""
    with lefts.function.range(*rows) as row:
        yield [[(table + (row + at) * 8).load(PTR) for at in range(rows[2])] for table in (lefts, outs)]


def _sweep(first: Value, end: Value, vector: Type) -> Iterator[tuple[Value, Value | None]]:
    """The offset in bytes and the mask, inside a loop over whole vectors, and then for any rest."""
    f, size = first.function, vector.bits // 8
    whole = first + ((end - first) & -vector.lanes)
    with f.range(first * size, whole * size, vector.lanes * size) as offset:
        yield offset, None
    with f.when(whole < end):
        yield whole * size, f.first_lanes(end - whole, vector.lanes)


def sum_each(vectors: list[Value]) -> Value:
    """One lane for each vector, which holds the sum of its lanes."""
    lanes, group = vectors[0].type.lanes, 128 // vectors[0].type.bits  # shuffles within 128 bits are cheap
    evens = [
        at + side + n for at in range(0, lanes, group) for side in (0, lanes) for n in range(0, group, 2)
    ]
    for _ in range(group.bit_length() - 1):
        vectors = [a.shuffle(b, evens) + a.shuffle(b, [n + 1 for n in evens]) for a, b in _pairs(vectors)]
    while (half := vectors[0].type.lanes // 2) >= group:
        vectors = [v.shuffle(v, range(half)) + v.shuffle(v, range(half, 2 * half)) for v in vectors]
    while len(vectors) > 1:
        vectors = [a.shuffle(b, range(2 * a.type.lanes)) for a, b in _pairs(vectors)]
    return vectors[0]


def _pairs(vectors: list[Value]) -> Iterator[tuple[Value, Value]]:
    return zip(vectors[::2], vectors[1::2], strict=True)
