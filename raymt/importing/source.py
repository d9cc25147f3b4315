"""Read the files of a public model, from a folder or from Hugging Face. None of them is run."""

import json
import logging
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError, safe_open
from torch import Tensor

from raymt.errors import RaymtError
from raymt.files import absolute

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be sharded
_LARGEST_JSON = 200_000_000  # bytes


class Source:
    """A model's files. Those of a Hugging Face name are downloaded when they are first read."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        folder, self._repository = absolute(given), os.fspath(given)
        self._folder = folder if folder.is_dir() else None
        self.name = folder.name if self._folder else self._repository
        if not self._folder and (folder.exists() or not _HUB_NAME.fullmatch(self._repository)):
            raise RaymtError(
                f"{given} is neither a folder nor a Hugging Face name. Give the folder that holds "
                "config.json, or a name such as google-t5/t5-small."
            )
        self._legacy: tuple[str, dict[str, Tensor]] | None = None  # the file that was read last
        if not self.has("config.json"):
            raise RaymtError(f"{given} has no config.json. Give a model in Hugging Face's layout.")
        self.config = self.json("config.json")

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file() if self._folder else name in self._listing[1]

    def file(self, name: str) -> Path:
        """Return the path of one of the model's files, which must exist."""
        if Path(name).name != name or not self.has(name):
            raise RaymtError(f"{self.name} lacks the file {name[:100]}. Get the whole model again.")
        if self._folder:
            return self._folder / name
        with self._hub() as hub:
            return Path(hub.hf_hub_download(self._repository, name, revision=self._listing[0]))

    def json(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file, or an empty dict if the model has no such file."""
        if not self.has(name):
            return {}
        if (path := self.file(name)).stat().st_size > _LARGEST_JSON:
            raise RaymtError(f"{path} is over {_LARGEST_JSON // 10**6} MB. Check that file.")
        with suppress(ValueError, RecursionError):
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        raise RaymtError(f"{path} is not a JSON object. Get that file again.")

    def licence(self) -> str | None:
        """Return the licence that the front matter of the model's card names."""
        if not self.has("README.md"):
            return None
        text = self.file("README.md").read_text(encoding="utf-8-sig", errors="replace")
        with suppress(yaml.YAMLError, AttributeError, IndexError, RecursionError):
            facts = yaml.safe_load(text.split("---", 2)[1][:100_000])
            found = facts.get("license_name") or facts.get("license")
            names = found if isinstance(found, list) else [found]
            return ", ".join(name for name in names if isinstance(name, str))[:200] or None
        return None

    @cached_property
    def tensor_files(self) -> dict[str, str]:
        """The file of each tensor."""
        for name in _WEIGHTS:
            if self.has(name):
                with self._reading(name) as (names, _):
                    return dict.fromkeys(names, name)
            if index := self.json(f"{name}.index.json"):
                return dict(index["weight_map"])
        raise RaymtError(
            f"{self.name} has no {' or '.join(_WEIGHTS)}. Save it again with transformers."
        )

    def tensor(self, name: str) -> Tensor:
        """Read one tensor, in fp32."""
        with self._reading(self.tensor_files[name]) as (_, read):
            tensor: Tensor = read(name)
        if not tensor.is_floating_point():
            raise RaymtError(f"The weights of {self.name} are quantised. Give the original model.")
        return tensor.float()

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[list[str], Any]]:
        """Yield a file's tensors' names, and a function that reads one."""
        path = self.file(name)
        try:
            if name.endswith(".safetensors"):
                with safe_open(path, "pt") as file:
                    yield file.keys(), file.get_tensor
                return
            if not self._legacy or self._legacy[0] != name:
                self._legacy = None  # so that two files are never in memory
                mapped = zipfile.is_zipfile(path)  # the oldest format cannot be mapped
                self._legacy = name, torch.load(path, "cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise RaymtError(
                f"{path} is damaged, or holds more than weights, and raymt runs no code from a "
                "model. Get its weights as safetensors."
            ) from None
        except (SafetensorError, RuntimeError, EOFError) as error:
            raise RaymtError(
                f"{path} is damaged ({str(error)[:100]}). Get it again, as with `git lfs pull`."
            ) from None
        yield list(self._legacy[1]), self._legacy[1].__getitem__

    @cached_property
    def _listing(self) -> tuple[str, set[str]]:
        """The newest revision and its files' names, from the cache if the hub is unreachable."""
        with self._hub() as hub:
            try:
                found = hub.model_info(self._repository)
            except Exception:  # the client passes on those of its HTTP library
                if not (cached := self._find_cached_revision(hub)):
                    raise
                log.info("Using the cached revision %s of %s", cached[0][:7], self._repository)
                return cached
        log.info("Downloading %s from Hugging Face", self._repository)
        return found.sha, {file.rfilename for file in found.siblings}

    def _find_cached_revision(self, hub: Any) -> tuple[str, set[str]] | None:
        """Return the latest revision in the client's cache, and the names of its cached files."""
        directory = Path(
            hub.constants.HF_HUB_CACHE, f"models--{self._repository.replace('/', '--')}"
        )
        configs = directory.glob("snapshots/*/config.json")
        if not (config := max(configs, key=lambda path: path.lstat().st_mtime, default=None)):
            return None
        return config.parent.name, {path.name for path in config.parent.iterdir()}

    @contextmanager
    def _hub(self) -> Iterator[Any]:
        try:
            import huggingface_hub
        except ImportError:
            raise RaymtError(
                f"{self._repository} is not a folder, and downloading needs Hugging Face's client. "
                "Run: pip install 'raymt[import]'"
            ) from None
        try:
            yield huggingface_hub
        except Exception as error:  # the client passes on those of its HTTP library
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            raise RaymtError(
                f"{self._repository} is not a folder, and cannot be downloaded ({cause}). Check "
                "the name and your connection, and set HF_TOKEN for a private or gated model."
            ) from None
