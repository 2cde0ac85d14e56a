import io
import json

import mido
import pytest

from recurra import InputError
from recurra.data import rolls

SONG = [[21, 60], [], [60, 108]]


def as_lists(songs):
    return [[rolls.notes_of(frame) for frame in song] for song in songs]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_floats_silent_voices_and_doubled_notes(encoding, tmp_path):
    song = [[60.0, 21, 60], [-1, -1], [108, 60]]
    content = {"title": "é", "train": [song], "valid": [song, song], "test": [song[1:]]}
    (tmp_path / "a.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    splits = rolls.read_splits(tmp_path)
    assert [as_lists(each) for each in vars(splits).values()] == [[SONG], [SONG, SONG], [SONG[1:]]]


@pytest.mark.parametrize(("count", "sizes"), [(3, [1, 1, 1]), (10, [6, 2, 2])])
def test_a_plain_list_is_split_in_order(count, sizes, tmp_path):
    songs = [[[30 + number]] for number in range(count)]
    (tmp_path / "a.json").write_text(json.dumps(songs))
    splits = [as_lists(each) for each in vars(rolls.read_splits(tmp_path / "a.json")).values()]
    assert list(map(len, splits)) == sizes
    assert [song for split in splits for song in split] == songs


def test_one_song_is_told_from_several():
    assert as_lists(rolls.as_songs([[], *SONG], "")) == as_lists(rolls.as_songs([[[], *SONG]], ""))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "line 1, column 1"),
        (b'{"train": [[[60]],\n', "line 2, column 1"),
        (b"\x80\x04\x95", "UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"7", "list of songs"),
        (b'{"train": [[[60]]], "val": []}', 'no "valid"'),
        (b'{"train": [], "train": []}', "'train' comes 2 times"),
        (b'{"train": []}', '"train" is'),
        (b'{"train": [[[60]], []]}', "song 2 is"),
        (b'{"train": [[[60], 62]]}', "song 1, frame 2 is 62"),
        (b"[[[60]], [[62]]]", "too few"),
        *(
            (b"[[[60], [%s]]]" % note, "frame 2: .* no key")
            for note in b'20 109 60.5 NaN true "C4" [60]'.split()
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(content, cause, tmp_path):
    (tmp_path / "broken.json").write_bytes(content)
    with pytest.raises(InputError, match=cause) as refusal:
        rolls.read_splits(tmp_path / "broken.json")
    assert "broken.json" in str(refusal.value)


def test_midi_holds_repeated_keys_and_keeps_a_last_rest():
    midi = mido.MidiFile(file=io.BytesIO(rolls.to_midi(rolls.as_roll([[60, 64], [60], [], [67], []], ""), 2)))
    events = [(each.type, each.note, each.time) for each in midi.tracks[0] if not each.is_meta]
    assert events == [
        ("note_on", 60, 0),
        ("note_on", 64, 0),
        ("note_off", 64, 240),
        ("note_off", 60, 240),
        ("note_on", 67, 240),
        ("note_off", 67, 240),
    ]
    assert midi.length == pytest.approx(1.25)


def test_the_chorales(real_data):
    splits = rolls.read_splits(real_data("jsb_chorales"))
    assert [len(each) for each in vars(splits).values()] == [229, 76, 77]
    assert rolls.notes_of(splits.test[0][0]) == [72, 76, 79, 84]
