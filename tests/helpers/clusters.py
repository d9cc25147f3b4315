"""Start a real Ray cluster on this machine, inside a network that has only the loopback."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import toy

FILES = Path(__file__).parents[2] / "cluster"
ADDRESS = "127.0.0.1:6379"
JOBS = "http://127.0.0.1:8265"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# An attempt to leave this network would show in a trace, and go nowhere.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
_CALLS = "connect,bind,sendto,sendmsg,sendmmsg,flock"
TRACER = ["strace", "-f", "--seccomp-bpf", "--decode-fds=path", "-e", f"trace={_CALLS}"]


def sharded_config(corpus, output, workers, steps=8):
    """Return a short run's config, with four languages that divide evenly among the workers."""
    return toy.brief(
        corpus,
        output,
        languages=["en", "de", "fr", "cs"],
        train={"steps": steps, "accumulate": 2},
        cluster={"workers": workers},
    )


def has_namespaces(*tools):
    present = all(map(shutil.which, ("unshare", "nsenter", "ip", *tools)))
    return present and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode


def need_namespaces(*tools):
    if not has_namespaces(*tools):
        pytest.skip(f"needs network namespaces, and {', '.join(tools) or 'nsenter'}")


def with_own_disk(folder, size):
    """Return a prefix under which a command sees an empty file system in place of `folder`."""
    mount = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]


def until(condition, seconds=180, process=None):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.01)
    return result


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Cluster:
    """A head with one CPU, and at most one other node, which is `second`."""

    def __init__(self, home):
        self.home, self._started, self._ports = home, [], 20000
        self.second = None
        self.environment = {"PATH": PATH, "HOME": str(home), "LANG": "C.UTF-8"}
        self.environment |= {"RAY_TMPDIR": str(home), "RAY_worker_niceness": "0"} | toy.FAST_START
        holder = self._keep(
            [*ISOLATED, "sh", "-c", "echo up && exec sleep infinity"], subprocess.PIPE
        )
        holder.stdout.readline()
        self._inside = ["nsenter", f"--target={holder.pid}", "--user", "--net"]
        self._inside.append("--preserve-credentials")

    def start_head(self, prefix=()):
        self.head = self._start_ray(*prefix, FILES / "local-head.sh")

    @property
    def local_disk(self):
        """A folder in whose place the second node has a disk of its own."""
        return self.home / "local"

    def start_second(self, disk="1m"):
        """Start the second node, unless it is running."""
        if self.second and self.second.poll() is None:
            return
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.local_disk.mkdir(exist_ok=True)
        options = f"--address={ADDRESS} --node-ip-address=127.0.0.1 --dashboard-agent-listen-port=0"
        prefix = with_own_disk(self.local_disk, disk)
        self.second = self._start_ray(*prefix, "ray", "start", "--block", *options.split())

    def kill_second(self):
        if self.second and self.second.poll() is None:
            kill_tree(self.second)

    def start(self, *command, **options):
        """Start a command that joins the cluster as a driver or as a client of its job server."""
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        process = subprocess.Popen(
            [*self._inside, *map(str, command)],
            **{"env": self.environment | quiet, "encoding": "utf-8", **options},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._started.append(process)
        return process

    def run(self, *command, expect=0, **options):
        return ended(self.start(*command, **options), expect)

    def raymt(self, *arguments):
        return self.start(*toy.command(*arguments, f"cluster.address={ADDRESS}"))

    def submit(self, folder, *arguments, flags=(), expect=0):
        job = ["ray", "job", "submit", "--address", JOBS, "--working-dir", ".", *flags]
        return self.run(*job, "--", "raymt", *arguments, cwd=folder, expect=expect)

    def close(self):
        for process in reversed(self._started):
            if process.poll() is None:
                kill_tree(process)

    def _start_ray(self, *start):
        log, self._ports = self.home / f"{secrets.token_hex(4)}.log", self._ports + 500
        sizes = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={2**27}"]
        ports = [f"--min-worker-port={self._ports}", f"--max-worker-port={self._ports + 499}"]
        command = [*self._inside, *start, *sizes, *ports]
        with log.open("w") as file:
            process = self._keep(command, file)
        until(lambda: "--block" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def _keep(self, command, output):
        environment = self.environment | {"PYTHONUNBUFFERED": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        self._started.append(process)
        return process


@contextmanager
def new_cluster():
    need_namespaces()
    # A short path, since Ray's sockets lie under it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        cluster = Cluster(Path(home))
        try:
            yield cluster
        finally:
            cluster.close()


def ended(process, expect=0):
    """Wait for a process to end with this code and no traceback, and return its messages."""
    messages = process.communicate(timeout=300)[0]
    assert process.returncode == expect, messages
    assert "Traceback" not in messages, messages
    return messages


def refusal(process):
    """Return the error line. Ray prints its own remarks around it."""
    return next(line for line in ended(process, 2).splitlines() if line.startswith("Error: "))


def workers_of(run, attempt, after_saving=True, process=None):
    """Return the process ids of a run's n-th attempt, once that has started or has saved."""

    def started():
        record = toy.events(run)
        places = [i for i, event in enumerate(record) if event["event"] == "started"][attempt:]
        saved = places and any(event["event"] == "saved" for event in record[places[0] :])
        return places and (saved or not after_saving) and record[places[0]]

    return [share["process"] for share in until(started, process=process)["workers"]]
