"""Download public corpora for `raymt data download`, and verify their checksums."""

import hashlib
import http.client
import logging
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from raymt.errors import RaymtError, suggest
from raymt.files import file_hash, require_local, write_bytes

log = logging.getLogger(__name__)

_TIMEOUT = 30
_LARGEST_FILE = 50_000_000


@dataclass(frozen=True)
class Dataset:
    """A corpus that can be downloaded: its address, its terms of use and its files."""

    url: str
    terms: str
    files: Mapping[str, str]  # name to SHA-256


DATASETS = {
    "multi30k": Dataset(
        url="https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d/data/task1/raw",
        terms=(
            "Multi30k (Elliott et al. 2016, 2017; Barrault et al. 2018) is for non-commercial "
            "research and education only. Cite its makers, as github.com/multi30k/dataset asks."
        ),
        files={
            "test_2016_flickr.cs.gz": "200a4a74cc9560f051924abb9803be008d1908d77f747e9141aeb86dfd2797f1",
            "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
            "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
            "test_2016_flickr.fr.gz": "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90",
            "train.cs.gz": "a65adb8b32e3bc664f21ecba7a6e7f6950fd1f405e135f7c312faabdb6255077",
            "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
            "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
            "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
            "val.cs.gz": "b63226e05c4bd5dd6a42897d74b86a1b9d2c31498252c572b1ea7f7996927fcc",
            "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
            "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
            "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
        },
    ),
}


def find_dataset(name: str) -> Dataset:
    if name not in DATASETS:
        raise RaymtError(f"Unknown corpus '{name}'. {suggest(name, DATASETS)}")
    return DATASETS[name]


def download(dataset: Dataset, folder: Path, mirror: str | None = None) -> None:
    """Fetch the files that `folder` lacks. A file is saved only if its checksum is right."""
    require_local(folder)
    log.info("%s", dataset.terms)
    for name, checksum in dataset.files.items():
        path = folder / name
        if path.exists():
            if file_hash(path) != checksum:
                raise RaymtError(
                    f"{path} exists and is not the published file. Move it away first."
                )
            continue
        url = f"{(mirror or dataset.url).rstrip('/')}/{name}"
        log.info("Fetching %s", url)
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
                content = response.read(_LARGEST_FILE)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RaymtError(
                f"Cannot fetch {url}: {error}. Check the connection and repeat the command, or "
                "give another source with --mirror."
            ) from None
        if hashlib.sha256(content).hexdigest() != checksum:
            raise RaymtError(
                f"{url} does not have the published checksum, so it was not saved. Repeat the "
                "command, or give another source with --mirror."
            )
        write_bytes(path, content)
    write_bytes(folder / "TERMS.txt", f"{dataset.terms}\n".encode())
