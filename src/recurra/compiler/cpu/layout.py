"""Where a kernel's arguments and buffers lie. The emitted code and its Python caller both read this."""

from collections.abc import Iterable

from recurra.compiler.cpu.products import ROUTINES, Flavour
from recurra.compiler.cpu.target import Target
from recurra.compiler.program import Buffer, Loop, Product, Program, Space

LINE = 64
CHUNK_ITEMS = 128  # weight gradients accumulate once for this many items, while those are in cache
MAX_BLOCK_ROWS = 48
CACHE_BYTES = 512 * 1024

SETTINGS = (
    "status", "thread_number", "thread_count", "barrier",
    "steps", "rows", "lengths", "order", "reverse", "seed",
    "parts", "blocks", "block_rows", "ring_mask", "by_columns",
    "workspace", "packed", "tape",
)  # fmt: skip
LOCALS = (
    "arguments",
    "home",
    "part",
    "rank",
    "team",
)  # a thread keeps these beside its copy of the arguments
ITEM_TABLES = ("row", "time", "step", "local", "lefts", "rights", "step_ends", "block_row", "block_length")
BAD_INDEX, DIVISION_BY_ZERO = 1, 2


def bytes_of(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _lines(size: int) -> int:
    return -(-size // LINE) * LINE


class Record:
    """Buffers side by side, for one item."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.offsets: dict[Buffer, int] = {}
        end = 0
        for buffer in sorted(
            buffers, key=lambda buffer: (-min(bytes_of(buffer), LINE // 2), -buffer.dtype.itemsize)
        ):
            self.offsets[buffer] = end
            end += (
                _lines(bytes_of(buffer)) if bytes_of(buffer) >= LINE // 2 else -(-bytes_of(buffer) // 8) * 8
            )
        self.pitch = (
            _lines(end) | LINE if end >= 1024 else _lines(end)
        )  # a power of two would share cache sets


class Layout:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.records = {
            space: Record(program.buffers(space)) for space in (Space.CARRY, Space.CHUNK, Space.STEP)
        }
        self.records[Space.TAPE] = Record(program.tape)
        self.products = [stage for stage in program.stages if isinstance(stage, Product)]
        self.flavours = list(dict.fromkeys(map(self.flavour, self.products)))
        self.totals = program.buffers(Space.TOTAL)
        stores = [store for stage in program.stages if isinstance(stage, Loop) for store in stage.stores]
        summed = [
            store.access.buffer
            for store in stores
            if store.access.buffer in self.totals and not store.scatter
        ]
        self.subtotals = Record(dict.fromkeys(summed))  # summing by chunks keeps long float32 sums accurate
        self.after_reads_carry = any(
            a.buffer.space is Space.CARRY for s in program.after for a in (*s.accesses, s.guard) if a
        )

        step_bytes = sum(record.pitch for space, record in self.records.items() if space is not Space.CHUNK)
        self.block_rows = max(6, min(MAX_BLOCK_ROWS, CACHE_BYTES // 2 // max(step_bytes, 1)))
        self.chunk_items = CHUNK_ITEMS
        self._place_arguments()
        self._place_weights()
        self._place_workspace()

    def flavour(self, product: Product) -> Flavour:
        return Flavour.choose(self.target, product.out.buffer.dtype, self.program.narrow_products)

    def _place_arguments(self) -> None:
        keys: list[object] = [*SETTINGS, *((flavour, name) for flavour in self.flavours for name in ROUTINES)]
        for buffer in self.program.inputs + self.program.outputs:
            keys += (
                [buffer, (buffer, "time"), (buffer, "row")] if buffer.space is Space.SEQUENCE else [buffer]
            )
        keys += [(buffer, end) for buffer in self.program.carries for end in ("first", "last")]
        self.argument_count = len(keys)
        self.slots = {key: 8 * at for at, key in enumerate([*keys, *LOCALS])}

    def _place_weights(self) -> None:
        self.packed: dict[object, tuple[int, Product]] = {}
        self.packed_bytes = 0
        for product in self.products:
            if not product.is_total and product.right not in self.packed:
                self.packed[product.right] = self.packed_bytes, product
                self.packed_bytes += _lines(
                    product.sizes.groups * self.flavour(product).packed_bytes(*product.sizes[2:])
                )

    def _place_workspace(self) -> None:
        """One workspace for each thread, which starts with its copy of the arguments."""
        items, rows = self.chunk_items, self.block_rows
        scratch = [
            self.flavour(p).scratch_bytes(items, p.sizes.m if p.is_total else p.sizes.k)
            for p in self.products
        ]
        sizes: dict[object, int] = {
            "slots": 8 * len(self.slots),
            **dict.fromkeys(ITEM_TABLES, 8 * (items + 1)),
            "subtotals": self.subtotals.pitch,
            Space.STEP: rows * self.records[Space.STEP].pitch,
            Space.CARRY: 2 * (rows + items * self.after_reads_carry) * self.records[Space.CARRY].pitch,
            Space.CHUNK: items * self.records[Space.CHUNK].pitch,
            "scratch": max(scratch, default=0),
            **{total: bytes_of(total) for total in self.totals},
        }
        self.areas: dict[object, int] = {}
        self.workspace_bytes = 0
        for key, size in sizes.items():
            self.areas[key] = self.workspace_bytes
            self.workspace_bytes += _lines(size)
