"""Public data sets, fetched once into the user's cache and checked against their sums."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from recurra.errors import InputError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Download:
    name: str
    mirrors: Sequence[str]
    sha256: Mapping[str, str]  # By file name.

    def fetch(self) -> Path:
        """The folder that holds the files. A cached file with the wrong sum is fetched again."""
        folder = platformdirs.user_cache_path("recurra") / "data" / self.name
        for file in self.sha256:
            self._fetch_file(file, folder)
        return folder

    def _fetch_file(self, file: str, folder: Path) -> None:
        import pooch
        import requests

        def download(url: str, target: str, _: object) -> None:
            log.info("Downloading %s", url)
            pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**16)(url, target, None)

        pooch.get_logger().setLevel(logging.WARNING)
        faults = []
        for mirror in self.mirrors:
            try:
                pooch.retrieve(mirror + file, self.sha256[file], file, folder, downloader=download)
                return
            except requests.HTTPError as error:
                faults.append(f"{mirror} answered {error.response.status_code}")
            except requests.RequestException:
                faults.append(f"no connection to {mirror}")
            except ValueError:
                faults.append(f"{mirror} sent a file with the wrong checksum")
            except OSError as error:
                faults.append(f"cannot write to {folder}: {error.strerror or error}")
                break
        raise InputError(
            f"cannot download {file}: {'; '.join(faults)}. "
            f"Try again, or set data.path to a folder that holds the {self.name} files."
        )
