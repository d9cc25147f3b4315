"""`cluster/serve.yaml` on a real Ray head, with two replicas.

The tests share the cluster. Any order works, but the last ones check the logs and the trace that
the others leave.
"""

import itertools
import os
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
import toy
import yaml
from clusters import FILES, JOBS, TRACER, need_namespaces, new_cluster, until
from prometheus_client.parser import text_string_to_metric_families
from test_outside_contact import endpoints, outside

import raymt

pytestmark = pytest.mark.slow

KEY = "open-sesame-7361"
CLIENTS = 8
# Joins a Unix socket, which the test can reach, to a port in the cluster's own network.
BRIDGE = """
import asyncio, contextlib, sys

async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)

async def join(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", sys.argv[2])
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

async def main():
    server = await asyncio.start_unix_server(join, sys.argv[1])
    print(flush=True)
    await server.serve_forever()

asyncio.run(main())
"""


def client_of(cluster, port, token=None):
    """Return a client of a port in the cluster. It sends Ray's token, unless given another."""
    token = token or (cluster.home / ".ray/auth_token").read_text()
    path = cluster.home / f"{port}.socket"
    cluster.start(sys.executable, "-c", BRIDGE, path, port).stdout.readline()
    return httpx.Client(
        transport=httpx.HTTPTransport(uds=str(path)),
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {token}", "Connection": "close"},
        timeout=180,
    )


@pytest.fixture(scope="module")
def served(trained, corpus, tmp_path_factory):
    """The repository's config, deployed as the manual says, with a copy of the toy model."""
    need_namespaces("strace")
    folder = tmp_path_factory.mktemp("ray-serve")
    model = shutil.copytree(trained.folder / "model", folder / "model")
    config = yaml.safe_load((FILES / "serve.yaml").read_text())
    config["applications"][0]["args"] |= {"model": str(model), "watch": 0.2, "require_key": True}
    (deployment,) = config["applications"][0]["deployments"]
    deployment["ray_actor_options"]["num_cpus"] = 0.5  # the head has one
    lines = toy.lines(corpus / "test.en")
    with new_cluster() as cluster:
        cluster.environment["PYTHONPATH"] += f"{os.pathsep}{FILES.parent}"
        cluster.environment |= {"RAYMT_API_KEY": KEY, "TMPDIR": str(cluster.home)}
        cluster.start_head([*TRACER, "-o", folder / "trace"])
        cluster.run("serve", "deploy", "--address", JOBS, toy.save(config, folder / "serve.yaml"))
        translations = raymt.Translator(model).translate(lines, "en", "de")
        served = SimpleNamespace(
            cluster=cluster,
            trace=folder / "trace",
            model=model,
            http=client_of(cluster, 8000, KEY),
            dashboard=client_of(cluster, 8265),
            expected=dict(zip(lines, translations, strict=True)),
        )
        until(lambda: len(replicas(served)) == 2)
        metrics_of_both(served)
        yield served


def replicas(served):
    """Return the process ids of the running replicas."""
    application = served.dashboard.get("/api/serve/applications/").json()["applications"]["raymt"]
    assert application["status"] != "DEPLOY_FAILED", application
    records = application["deployments"].get("server", {}).get("replicas", [])
    return {record["pid"] for record in records if record["state"] == "RUNNING"}


def metrics_of_both(served):
    """Ask for /metrics until two processes have answered. Return each one's sums by name."""
    found = {}

    def ask():
        with suppress(httpx.TransportError):
            if (answer := served.http.get("/metrics")).is_success:
                sums = {}
                for family in text_string_to_metric_families(answer.text):
                    for sample in family.samples:
                        sums[sample.name] = sums.get(sample.name, 0) + sample.value
                found[sums["raymt_encoded_sentences_created"]] = sums
        return len(found) == 2

    until(ask)
    return list(found.values())


def translate(served, text):
    return served.http.post("/translate", json={"q": text, "source": "en", "target": "de"})


@contextmanager
def load(served):
    """Send sentences from several clients without a pause, and give the list of their statuses."""
    statuses, done = [], threading.Event()

    def client(number):
        pairs = itertools.islice(itertools.cycle(served.expected.items()), number, None)
        for text, expected in itertools.takewhile(lambda _: not done.is_set(), pairs):
            answer = translate(served, text)
            assert not answer.is_success or answer.json() == {"translatedText": expected}
            statuses.append(answer.status_code)
            done.wait(0.1)  # leaves some of a small machine to a replica that is starting

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        try:
            yield statuses
        finally:
            done.set()
            for own in clients:
                own.result()


def await_more(statuses, count=5 * CLIENTS):
    wanted = len(statuses) + count
    until(lambda: len(statuses) >= wanted)


def test_both_replicas_translate_as_the_translator_does(served):
    with load(served) as statuses:
        until(lambda: all(own.get("raymt_sentences_total") for own in metrics_of_both(served)))
        await_more(statuses)
    assert set(statuses) == {200}


def test_the_page_the_key_and_the_limits(served):
    assert "default-src 'none'" in served.http.get("/").headers["content-security-policy"]
    wrong = served.http.post("/detect", json={"q": "one", "api_key": "wrong"})
    assert (wrong.status_code, wrong.json()["error"][:20]) == (403, "The API key is wrong")
    assert translate(served, "one " * 600_000).status_code == 413


def test_any_replica_gives_a_translated_file(served):
    file, fields = ("a.txt", "\n".join(served.expected)), {"source": "en", "target": "de"}
    answer = served.http.post("/translate_file", data=fields, files={"file": file})
    assert re.search(r"/translation\.txt\?token=[0-9a-f]{32}$", answer.json()["translatedFileUrl"])
    for _ in range(20):
        download = served.http.get(answer.json()["translatedFileUrl"])
        assert download.text.splitlines() == list(served.expected.values())


def test_a_killed_replica_loses_only_its_open_requests_and_is_replaced(served):
    victim, survivor = replicas(served)
    with load(served) as statuses:
        await_more(statuses)
        os.kill(victim, signal.SIGKILL)
        until(lambda: len(replicas(served) - {victim}) == 2)
        until(lambda: all(own.get("raymt_sentences_total") for own in metrics_of_both(served)))
        replaced = len(statuses)
        await_more(statuses)
    assert survivor in replicas(served)
    assert set(statuses) <= {200, 500}
    assert statuses.count(500) <= CLIENTS
    assert set(statuses[replaced:]) == {200}


def test_every_replica_takes_up_an_added_language_under_load(served, corpus, tmp_path):
    changes = {"languages": ["en", "cs"], "data": {"valid": []}, "train": {"steps": 2}}
    added = raymt.add_language(toy.config(corpus, tmp_path, base=str(served.model), **changes))
    before = replicas(served)
    with load(served) as statuses:
        await_more(statuses)
        served.model.rename(served.model.with_name("old"))
        shutil.move(added.folder / "model", served.model)
        until(lambda: all(own["raymt_model_swaps_total"] for own in metrics_of_both(served)))
        await_more(statuses)
    assert set(statuses) == {200}
    assert "cs" in [language["code"] for language in served.http.get("/languages").json()]
    assert replicas(served) == before


def test_rays_metrics_have_those_of_each_replica(served):
    (node,) = served.dashboard.get("/nodes?view=summary").json()["data"]["summary"]
    exporter = client_of(served.cluster, node["raylet"]["metricsExportPort"])

    def counts():
        text = exporter.get("/metrics").text
        lines = re.findall(r'^ray_raymt_sentences_total.*source="fr".*', text, re.MULTILINE)
        families = text_string_to_metric_families("\n".join(lines))
        return {s.labels["replica"]: s.value for family in families for s in family.samples}

    for _ in range(30):
        fields = {"q": "un deux", "source": "fr", "target": "en"}  # no other test sends French
        assert served.http.post("/translate", json=fields).is_success
    until(lambda: sum(counts().values()) == 30)
    assert len(counts()) == 2


def test_rays_logs_have_neither_text_nor_key(served):
    query = {"q": "Rumpelstiltskin", "source": "en", "target": "de", "api_key": KEY}
    assert served.http.post("/translate", params=query).is_success
    assert served.http.get("/the-last-request").status_code == 404

    def logs():
        files = (served.cluster.home / "ray/session_latest/logs").rglob("*")
        return b"".join(file.read_bytes() for file in files if file.is_file()).decode("latin-1")

    until(lambda: "GET / 404" in logs())
    assert "POST /translate 200" in (text := logs())
    assert query["q"] not in text
    assert KEY not in text


def test_the_cluster_contacts_nothing_outside_and_serves_on_the_loopback(served):
    trace = served.trace.read_text(errors="replace")
    assert outside(trace) == set()
    bound = {str(address) for address, port in endpoints(trace, "bind") if port == 8000}
    assert bound == {"127.0.0.1"}
