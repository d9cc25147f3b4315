"""The key-value store through which torch.distributed's ranks find each other.

torch's TCPStore listens on every interface, and its FileStore needs `flock` to hold across nodes.
This one keeps its keys in the supervisor, and reaches it over Ray's own connections.
"""

import time
from datetime import timedelta
from typing import Any

import ray
from torch.distributed import Store  # type: ignore[attr-defined]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25  # seconds between polls


class RayStore(Store):
    """A torch.distributed store that keeps its keys in the supervisor actor.

    torch holds only the C++ half of this object, so the caller must keep a reference to it for as
    long as the process group lasts.
    """

    def __init__(self, supervisor: Any) -> None:
        super().__init__()
        self._supervisor = supervisor

    def set(self, key: str, value: str | bytes) -> None:
        content = value.encode() if isinstance(value, str) else value
        ray.get(self._supervisor.set_key.remote(key, content))

    def add(self, key: str, value: int) -> int:
        return int(ray.get(self._supervisor.add_to_key.remote(key, value)))

    def get(self, key: str) -> bytes:
        return self._await([key])[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Wait with no time limit: the supervisor ends a stall, and names the missing worker."""
        self._await(keys)

    def check(self, keys: list[str]) -> bool:
        return None not in ray.get(self._supervisor.read_keys.remote(keys))

    def clone(self) -> "RayStore":
        return self

    def _await(self, keys: list[str]) -> list[bytes]:
        """Return the keys' values, once all are set.

        It polls, since blocking calls from many ranks would take all of the supervisor's threads.
        """
        pause = _FIRST_PAUSE
        while None in (values := ray.get(self._supervisor.read_keys.remote(keys))):
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return list(values)
