"""Seeded ways to spoil a file. Each takes bytes and a `random.Random`, and returns other bytes."""

import gzip
import io
import json
import re
import zipfile

NUMBERS = [b"0", b"-1", b"0.5", b"nan", b"inf", b"1e39", b"1e999", b"9" * 400, b"9" * 5000, "²".encode()]
NUMBERS += [str(number).encode() for number in (10**9, 2**31, 2**32 + 1, 2**40, 2**63, -(2**63), 10**30)]
VALUES = [None, True, 0, -1, 0.5, 10**9, 2**63, 10**400, 1e308, float("nan"), "", "x", "\0", "\ud800"]
VALUES += ["x" * 300, [], [[]], [None], ["x"], [1, 2], {}, {"x": 1}]
MARKS = [b"\0", b"\xff\xfe", b"\r", b"\n", b"\t", b" ", *(bytes([mark]) for mark in b"\"',:;-.[]{}<>&*!#@\\")]
HEADER = 128


def place(content, draw):
    """Half of all damage falls on the start, where headers lie."""
    return draw.randrange(min(len(content), HEADER) if draw.random() < 0.5 else len(content))


def truncate(content, draw):
    return content[: place(content, draw)]


def flip_bit(content, draw):
    at = place(content, draw)
    return content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :]


def change_bytes(content, draw):
    start = place(content, draw)
    old = content[start : start + draw.choice([1, 1, 4, 16])]
    new = draw.choice([b"", old * 2, b"\xff" * len(old), b"\x7f" * len(old), bytes(len(old))])
    return content[:start] + new + content[start + len(old) :]


def insert_mark(content, draw):
    at = place(content, draw)
    return content[:at] + draw.choice(MARKS) + content[at:]


def change_lines(content, draw):
    lines = content.splitlines(keepends=True)
    at = place(lines, draw)
    lines[at : at + 1] = draw.choice([[], [lines[at]] * 2, [draw.choice(lines)], [b"\n"]])
    return b"".join(lines[: draw.choice([at + 1, None, None])])


def replace_match(pattern, choices, content, draw):
    if not (matches := list(re.finditer(pattern, content))):
        return flip_bit(content, draw)
    match = matches[place(matches, draw)]
    return (
        content[: match.start()]
        + draw.choice(choices or [b"", *draw.choice(matches).group(0, 0)])
        + (content[match.end() :])
    )


def change_number(content, draw):
    return replace_match(rb"\d+(\.\d+)?", NUMBERS, content, draw)


def change_word(content, draw):
    return replace_match(rb"[\w.]+", None, content, draw)


def change_value(content, draw):
    """Walks down a JSON document, so that a key near its root is hit as often as a long list is."""
    parent, key = (root := [json.loads(content)]), 0
    while isinstance(inner := parent[key], list | dict) and inner and draw.random() < 0.9:
        parent, key = inner, draw.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    if parent is not root and draw.random() < 0.15:
        del parent[key]
    else:
        parent[key] = draw.choice([*VALUES, [parent[key]], str(parent[key])])
    return json.dumps(root[0]).encode()


def change_member(content, draw):
    """The archive stays whole, so its checksums do not hide the damage."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(packed := io.BytesIO(), "w") as new:
        chosen = draw.choice(old.namelist())
        for member in old.infolist():
            inner = old.read(member)
            new.writestr(member, damage(inner, draw) if member.filename == chosen else inner)
    return packed.getvalue()


def change_unzipped(content, draw):
    return gzip.compress(damage(gzip.decompress(content), draw), mtime=0)


def change_directory(content, draw):
    """Zip and Parquet keep their headers at the end."""
    return draw.choice([flip_bit, change_bytes])(content[::-1], draw)[::-1]


ANY = [truncate, flip_bit, change_bytes, insert_mark, change_lines, change_word, change_number, change_number]
BY_START = {
    b"PK\3\4": [change_member] * 8 + [change_directory] * 4,
    b"\x1f\x8b": [change_unzipped] * 12,
    b"PAR1": [change_directory] * 4,
    b"{": [change_value] * 12,
    b"[": [change_value] * 12,
}


def damage(content, draw):
    ways = ANY + [way for start, own in BY_START.items() if content.startswith(start) for way in own]
    if change_value in ways and content.count(b"\n{") > 0:  # JSON lines.
        lines = content.splitlines()
        at = draw.randrange(len(lines))
        return b"\n".join([*lines[:at], damage(lines[at], draw), *lines[at + 1 :], b""])
    while (damaged := draw.choice(ways)(content, draw)) == content:
        pass
    return damaged
