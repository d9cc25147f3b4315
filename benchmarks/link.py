"""Two network namespaces joined by a veth pair, which can be cut or slowed.

Neither has a route to anywhere else. It needs `unshare`, `nsenter`, `ip` and `tc`, and no root.
"""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "veth0"  # on both sides

_HOLD = ["sh", "-c", "ip link set lo up && echo up && exec cat"]  # until its input closes


@dataclass(frozen=True)
class Link:
    holders: tuple[int, int]  # a process in each namespace

    def inside(self, side: int) -> list[str]:
        """Return the prefix that runs a command on one side."""
        return _enter(self.holders[side])

    def set_up(self, up: bool) -> None:
        """Restore the link, or cut it: packets are then lost silently, as on a real network."""
        for side in (0, 1):
            self._shape(side, *(["pfifo"] if up else ["pfifo", "limit", "0"]))

    def limit(self, megabits: int) -> None:
        """Limit the rate in each direction. The bucket holds 2 ms of it, or one packet."""
        burst = max(250 * megabits, 70_000)
        for side in (0, 1):
            self._shape(side, *f"tbf rate {megabits}mbit burst {burst} latency 100ms".split())

    def run(self, side: int, *command: str) -> None:
        subprocess.run([*self.inside(side), *command], check=True)

    def _shape(self, side: int, *queue: str) -> None:
        tc = [*self.inside(side), "tc", "qdisc"]
        subprocess.run([*tc, "del", "dev", INTERFACE, "root"], capture_output=True)
        subprocess.run([*tc, "add", "dev", INTERFACE, "root", *queue], check=True)


@contextmanager
def new_link() -> Iterator[Link]:
    """Create the two namespaces and their link, which last until the block ends."""
    with ExitStack() as stack:

        def hold(*prefix: str) -> int:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen([*prefix, *_HOLD], **pipes))
            if not holder.stdout or not holder.stdout.readline():
                raise OSError("This machine does not allow network namespaces")
            return holder.pid

        first = hold("unshare", "--map-root-user", "--net")
        link = Link((first, hold(*_enter(first), "unshare", "--net")))
        pair = f"name {INTERFACE} type veth peer name {INTERFACE} netns {link.holders[1]}"
        link.run(0, "ip", "link", "add", *pair.split())
        for side, address in enumerate(ADDRESSES):
            link.run(side, "ip", "address", "add", f"{address}/24", "dev", INTERFACE)
            link.run(side, "ip", "link", "set", INTERFACE, "up")
        yield link


def _enter(holder: int) -> list[str]:
    return ["nsenter", f"--target={holder}", "--user", "--net", "--preserve-credentials"]
