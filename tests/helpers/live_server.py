"""Real servers on the loopback, in a thread or as `raymt serve`, and a brake for their model."""

import re
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx
import toy
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from raymt.serving.app import create_app
from raymt.serving.engine import ServedEngine
from raymt.serving.settings import ServerSettings

PATIENCE = 60  # seconds, after which a test that hangs fails


def until(condition):
    """Wait for a condition to hold."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        self.url = url

    def ask(self, q, source="en", target="de", **more):
        return self.post("/translate", json={"q": q, "source": source, "target": target, **more})

    def translate(self, *fields, **more):
        answer = self.ask(*fields, **more)
        assert answer.status_code == 200, answer.text
        return answer.json()["translatedText"]

    def upload(self, name, content, source="en", target="de", **more):
        fields = {"source": source, "target": target, **more}
        return self.post("/translate_file", data=fields, files={"file": (name, content)})

    def samples(self, name):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [s for family in families for s in family.samples if s.name == f"raymt_{name}"]

    def metric(self, name, **labels):
        """Return the sum of a metric's samples that have these labels."""
        return sum(s.value for s in self.samples(name) if labels.items() <= s.labels.items())

    def model(self):
        return self.get("/ready").json()["model"]


@contextmanager
def in_a_thread(model, **settings):
    """Run the application under uvicorn in this process, and give a client of it."""
    app = create_app(ServerSettings(str(model), device="cpu", **settings))
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, loop="asyncio", ws="none"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        until(lambda: server.started or not thread.is_alive())
        port = server.servers[0].sockets[0].getsockname()[1]
        with Client(f"http://127.0.0.1:{port}") as client:
            yield client
    finally:
        server.should_exit = True
        thread.join(PATIENCE)
    assert not thread.is_alive()


@contextmanager
def as_a_command(model, log, *options, **popen):
    """Run `raymt serve` with its output in the file `log`, and give the process and a client."""
    command = toy.command("serve", model, "--port", 0, *options)
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **popen) as process,
    ):
        try:
            until(lambda: re.search(r"http://\S+\n", log.read_text()) or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            port = re.search(r"http://\S+:(\d+)", log.read_text())[1]
            with Client(f"http://127.0.0.1:{port}") as client:
                yield process, client
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()


class Brake:
    """Holds each batch before its search until it is let through, and lists the batches."""

    def __init__(self, monkeypatch):
        self.batches, self._turns = [], threading.Semaphore(0)
        search = ServedEngine.search

        def held(engine, leg, sources, settings):
            self.batches.append(sources)
            assert self._turns.acquire(timeout=PATIENCE)
            return search(engine, leg, sources, settings)

        monkeypatch.setattr(ServedEngine, "search", held)

    def let_through(self, batches=100_000):
        self._turns.release(batches)
