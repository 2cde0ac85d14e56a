"""Trains `digits` and photographs the top of its report for the README. It needs `chromium` on PATH."""

import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import recurra

PICTURE = Path(__file__).parents[1] / "docs" / "pictures" / "report.png"
WIDTH, HEIGHT = 1100, 680
FLAGS = (
    *("--headless", "--disable-gpu", "--hide-scrollbars", "--no-first-run", "--disable-quic"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


def photograph(browser, page, picture, height=HEIGHT):
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start as root.
    with TemporaryDirectory() as profile:
        options = [f"--user-data-dir={profile}", f"--window-size={WIDTH},{height}", f"--screenshot={picture}"]
        command = [browser, *FLAGS, *["--no-sandbox"] * is_root, *options, page.resolve().as_uri()]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
    Image.open(picture).convert("RGB").quantize(128).save(picture, optimize=True)


def main():
    if not (browser := shutil.which("chromium")):
        raise SystemExit("cannot find chromium. Install it, and put it on PATH.")
    with TemporaryDirectory() as folder:
        run = recurra.train("digits", out=Path(folder, "digits"))
        photograph(browser, run.path / "report.html", PICTURE)


if __name__ == "__main__":
    main()
