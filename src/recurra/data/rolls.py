"""Piano rolls: songs as frames of 88 keys, read from JSON and written as MIDI. Shapes: T time."""

import io
import reprlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.data.files import read_json
from recurra.data.ragged import Ragged
from recurra.data.splits import Splits
from recurra.errors import InputError, require_extra

LOWEST, KEYS = 21, 88  # A0, as a MIDI note, to C8.
SILENT_VOICE = -1
SPLITS = ("train", "valid", "test")
HELD_OUT = 0.2  # Of a plain list of songs, for validation and again for the test.
PUBLISHED = "jsb-chorales-quarter.json"
MAX_FILE_BYTES = 2**26
TICKS_A_BEAT, VELOCITY = 480, 80


def read_splits(path: Path) -> Splits[Ragged]:
    path, content = _load(path)
    return as_splits(content, str(path))


def as_splits(content: Any, origin: str) -> Splits[Ragged]:
    if isinstance(content, dict):
        return Splits(*(_split(content, name, origin) for name in SPLITS))
    songs = as_songs(content, origin)
    if len(songs) < len(SPLITS):
        raise InputError(f"{origin} has {len(songs)} song(s), too few to train, validate and test. Add more.")
    held = round(HELD_OUT * len(songs))
    return Splits(*map(songs.select, torch.arange(len(songs)).tensor_split([-2 * held, -held])))


def read_songs(path: Path) -> Ragged:
    """All the songs of a list, or the test split of a file that has splits."""
    path, content = _load(path)
    return _split(content, "test", path) if isinstance(content, dict) else as_songs(content, str(path))


def as_songs(content: Any, origin: str) -> Ragged:
    """From a list of songs, or one song: a list of frames, each a list of MIDI notes."""
    if not isinstance(content, list | tuple) or not content:
        raise InputError(f"{origin} is {reprlib.repr(content)}. Give a list of songs.")
    inner = (member for each in content if isinstance(each, list | tuple) for member in each)
    is_one_song = isinstance(next(inner, 0), int | float)
    songs = [content] if is_one_song else content
    return Ragged.of([as_roll(song, f"{origin}, song {number}") for number, song in enumerate(songs, 1)])


def as_roll(song: Any, origin: str) -> Tensor:
    """Boolean [T, 88]."""
    if not isinstance(song, list | tuple) or not song:
        raise InputError(f"{origin} is {reprlib.repr(song)}. A song is a list of one or more frames.")
    roll = np.zeros((len(song), KEYS), bool)
    for index, frame in enumerate(song):
        if not isinstance(frame, list | tuple):
            raise InputError(
                f"{origin}, frame {index + 1} is {reprlib.repr(frame)}. "
                "A frame is a list of MIDI notes, such as [60, 64], or [] for silence."
            )
        for note in frame:
            if isinstance(note, int | float) and LOWEST <= note < LOWEST + KEYS and note == int(note):
                roll[index, int(note) - LOWEST] = True
            elif note != SILENT_VOICE:
                raise InputError(
                    f"{origin}, frame {index + 1}: {reprlib.repr(note)} is no key of a piano. "
                    f"Give whole MIDI notes from {LOWEST} to {LOWEST + KEYS - 1}."
                )
    return torch.from_numpy(roll)


def notes_of(frame: Tensor) -> list[int]:
    return (frame.nonzero()[:, 0] + LOWEST).tolist()


def parse_prompt(prompt: str) -> Tensor:
    try:
        song = [[int(note) for note in frame.split()] for frame in prompt.split(",")]
    except ValueError as error:
        raise InputError(
            "the prompt must be MIDI notes, with commas between frames, as in '60 64 67, 59 62 67'."
        ) from error
    return as_roll(song, "the prompt")


def written(frame: Tensor) -> str:
    return " ".join(map(str, notes_of(frame)))


def to_midi(roll: Tensor, frames_per_beat: int) -> bytes:
    """One piano track at MIDI's default 120 beats a minute. A key down in adjacent frames is held."""
    require_extra("audio", "mido")
    import mido

    silence = torch.zeros(1, KEYS, dtype=torch.int8)
    changes = torch.cat([silence, roll.to(torch.int8), silence]).diff(dim=0).numpy()
    track, now = mido.MidiTrack(), 0
    for frame, key in np.argwhere(changes).tolist():
        tick = frame * TICKS_A_BEAT // frames_per_beat
        kind = "note_on" if changes[frame, key] > 0 else "note_off"
        track.append(mido.Message(kind, note=LOWEST + key, velocity=VELOCITY, time=tick - now))
        now = tick
    track.append(mido.MetaMessage("end_of_track", time=len(roll) * TICKS_A_BEAT // frames_per_beat - now))
    file = io.BytesIO()
    mido.MidiFile(type=0, ticks_per_beat=TICKS_A_BEAT, tracks=[track]).save(file=file)
    return file.getvalue()


def _split(content: dict[str, Any], name: str, path: Path | str) -> Ragged:
    if name not in content:
        raise InputError(
            f'{path} has no "{name}", only the keys {reprlib.repr(list(content))}. '
            'Give "train", "valid" and "test", or a plain list of songs.'
        )
    return as_songs(content[name], f'{path}, "{name}"')


def _load(path: Path) -> tuple[Path, Any]:
    if path.is_dir():
        files = sorted(path.glob(PUBLISHED)) or sorted(path.glob("[!.]*.json"))
        if len(files) != 1:
            raise InputError(f"{path} is a folder of {len(files)} JSON files. Name one file.")
        path = files[0]
    if path.suffix.lower() in (".pkl", ".pickle", ".npz", ".mat", ".mid", ".midi"):
        raise InputError(f"{path} is a {path.suffix} file, and only JSON is read. Save its songs as JSON.")
    return path, read_json(path, MAX_FILE_BYTES)
