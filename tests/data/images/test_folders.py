import pytest
from PIL import Image

from recurra import InputError
from recurra.data.images.folders import image_files, split_listings


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(folder / name, "PNG")
    return folder


def test_listings_are_sorted_and_hold_only_images(tmp_path):
    fill(tmp_path, "10.png", "2.JPG", "unnamed", "x.dat", "._2.JPG", "__MACOSX/a.png", ".cache/a.png")
    for stray in (".DS_Store", "Thumbs.db", "README.md", "labels.csv"):
        (tmp_path / stray).write_bytes(b"P1 is not a picture")
    (tmp_path / "empty.png").touch()
    assert image_files(tmp_path) == ["2.JPG", "10.png", "empty.png", "unnamed", "x.dat"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = fill(tmp_path / "set", "a/1.png")
    (root / "b").symlink_to(fill(tmp_path / "elsewhere", "2.png"))
    for name, target in {"a/up": root, "a/above": tmp_path, "b/back": root, "self": root / "self"}.items():
        (root / name).symlink_to(target)
    assert image_files(root) == ["a/1.png", "b/2.png"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("1.png 2.png", {"train": None}),
        ("cat/1.png dog/more/1.png", {"train": ["cat", "dog"]}),
        ("zip/set/cat/1.png zip/set/dog/1.png", {"train": ["cat", "dog"]}),
        ("Train/a/1.png val/a/1.png TEST/1.png cover.png", {"train": ["a"], "valid": ["a"], "test": None}),
        ("seg_train/seg_train/a/1.png seg_test/seg_test/a/1.png", {"train": ["a"], "test": ["a"]}),
        ("train/a/1.png extra/1.png", {"train": ["a"]}),
        ("train/1.png", {"train": None}),
        ("car/1.png train/1.png", {"train": ["car", "train"]}),
        ("a/1.png b/1.png test_tube/1.png train/1.png", {"train": ["a", "b", "test_tube", "train"]}),
    ],
)
def test_splits_and_classes_are_told_apart(tmp_path, files, expected):
    listings = split_listings(fill(tmp_path, *files.split()))
    assert {split: listing.classes for split, listing in listings.items()} == expected
    assert all((each.root / name).is_file() for each in listings.values() for name in each.names)


def test_what_is_left_out_is_named(tmp_path, caplog):
    (fill(tmp_path, "cat/1.png", "dog/1.png") / "bird").mkdir()
    assert split_listings(tmp_path)["train"].classes == ["cat", "dog"]
    assert "bird holds no images" in caplog.text
    assert split_listings(fill(tmp_path, "loose.png"))["train"].classes is None
    assert "loose.png lies in no class folder" in caplog.text


def test_two_folders_for_one_split_are_refused(tmp_path):
    with pytest.raises(InputError, match="val and valid for one split"):
        split_listings(fill(tmp_path, "train/1.png", "val/1.png", "valid/1.png"))
