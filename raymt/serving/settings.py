"""The server's settings. Each is an option of `raymt serve`, with dashes for the underscores."""

import ipaddress
import os
from dataclasses import dataclass, field

from raymt.errors import RaymtError

KEY_VARIABLE = "RAYMT_API_KEY"
MEGABYTE = 1_000_000

_POSITIVE = ("max_body", "max_characters", "max_texts", "max_requests", "module_memory")


@dataclass(frozen=True)
class ServerSettings:
    """What to serve, and within which limits. Building it checks the values."""

    model: str  # a run, a model, a checkpoint, an export or a models:/ address
    host: str = "127.0.0.1"
    port: int = 5000
    device: str = "auto"
    api_key: str | None = field(default_factory=lambda: os.environ.get(KEY_VARIABLE), repr=False)
    allow_anonymous: bool = False  # permits a non-loopback host without an API key
    allow_origin: tuple[str, ...] = ()  # web pages that may call the server from a browser
    access_log: bool = False
    replicated: bool = False  # several servers share one address, and so need `download_folder`
    download_folder: str | None = None  # keeps translated files for all servers that share it

    max_body: float = 2.0  # megabytes in a request's body, an uploaded file included
    max_characters: int = 20_000  # in all the texts of a request, or in one paragraph of a file
    max_texts: int = 500  # in a list
    max_requests: int = 128  # that are being translated, or are waiting for it
    module_memory: float = 4000.0  # megabytes of loaded modules
    watch: float = 2.0  # seconds between looks for a new version of the model; 0 never looks
    drain: float = 25.0  # seconds that open requests get after SIGTERM

    # As for `raymt translate`:
    beam: int | None = None
    length_penalty: float | None = None
    no_repeat: int | None = None
    split: str = "auto"
    protect: str = "auto"
    glossary: str | None = None
    pattern: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            self._require(0 < getattr(self, name) < 1e12, name, "above 0")
        for name in ("watch", "drain"):
            self._require(0 <= getattr(self, name) <= 1e6, name, "from 0 to 1,000,000 seconds")
        self._require(0 <= self.port <= 65535, "port", "from 0 to 65535")
        if self.api_key is not None and not self.api_key.strip():
            raise RaymtError(
                f"The API key is empty. Give one in {KEY_VARIABLE} or --api-key, or leave out both "
                "to serve without a key."
            )
        if self.replicated and not self.download_folder:
            raise RaymtError(
                "--replicated needs --download-folder, because a download may reach a different "
                "server than its upload. Give a directory that all the servers share."
            )

    def allows_address(self, address: str) -> bool:
        """Return whether the server may listen on `address`, an IP address or a host name."""
        if self.api_key is not None or self.allow_anonymous:
            return True
        try:
            return ipaddress.ip_address(address).is_loopback
        except ValueError:
            return address == "localhost"

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            option = name.replace("_", "-")
            raise RaymtError(f"--{option} must be {wanted}, not {getattr(self, name)}.")
