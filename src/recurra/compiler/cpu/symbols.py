"""The functions that an object file takes from the process. LLVM's JIT writes Mach-O on macOS, else ELF."""

import struct
from collections.abc import Iterator

_SYMBOL_TABLE = 2  # as an ELF section's type, and as a Mach-O command


def undefined_symbols(code: bytes) -> list[str]:
    starts = _in_elf(code) if code.startswith(b"\x7fELF") else _in_mach_o(code)
    names = (code[start : code.index(0, start)].decode() for start in starts)
    return [name for name in names if name not in ("", "_GLOBAL_OFFSET_TABLE_")]  # the linker makes that


def _in_elf(code: bytes) -> Iterator[int]:
    first, size, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + at * size) for at in range(count)]
    for kind, start, length, link in sections:
        if kind == _SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + length]):
                if not section:
                    yield sections[link][1] + name


def _in_mach_o(code: bytes) -> Iterator[int]:
    (commands,), place = struct.unpack_from("<16xI", code), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, place)
        if kind == _SYMBOL_TABLE:
            start, count, names = struct.unpack_from("<8xIII", code, place)
            for name, section in struct.iter_unpack("<IxB10x", code[start : start + 16 * count]):
                if not section:
                    yield names + name + 1  # past the underscore that C names get there
        place += size
