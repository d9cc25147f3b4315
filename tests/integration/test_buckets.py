"""Corpora, caches, runs and models in a bucket, on a real S3 server that sometimes fails."""

import errno
import hashlib
import itertools
import json
import subprocess
import threading
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import s3
import s3fs
import toy
from clusters import until

import raymt
from raymt import RaymtError
from raymt.buckets import fencing, lease, store, transfers
from raymt.buckets.uris import mirror, name_of
from raymt.cluster import resources
from raymt.storage import bucket_run
from raymt.storage.bucket_model import download_model
from raymt.storage.events import EventLog, Follower
from raymt.storage.run_folder import FORMAT, RunFolder

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with s3.serving() as server:
        yield server


class Bucket:
    """An empty bucket, with a client of the test's own."""

    def __init__(self, server, folder, patch):
        self.server, self._folder, self._patch = server, folder, patch
        for name, value in s3.environment(server.http.port).items():
            patch.setenv(name, value)
        self.uri = f"s3://b{uuid.uuid4().hex[:12]}"
        self.client = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        self.client.mkdir(self.uri)
        self.fresh_node()

    def fresh_node(self):
        """Go on with an empty disk, and return the folder that stands for it."""
        home = self._folder / uuid.uuid4().hex[:6]
        self._patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        self._patch.setenv("XDG_DATA_HOME", str(home / "data"))
        self.server.requests.clear()
        return home

    def put(self, folder, to):
        files = toy.files_of(folder)
        self.client.pipe({f"{self.uri}/{to}/{name}": x for name, x in files.items()})

    def keys(self, prefix):
        start = len(f"{self.uri}/{prefix}/") - len("s3://")
        return [key[start:] for key in self.client.find(f"{self.uri}/{prefix}")]

    def files(self, prefix):
        return {
            key: self.client.cat_file(f"{self.uri}/{prefix}/{key}") for key in self.keys(prefix)
        }

    def config(self, corpus, **changes):
        """Return a short run's config, which has its output and its cache in the bucket."""
        own = {"data": {"cache": None}, "train": {"checkpoint_every": 2}, "languages": ["en", "de"]}
        return toy.brief(corpus, f"{self.uri}/runs/a", **toy.overlay(own, changes))


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    yield Bucket(server, tmp_path, monkeypatch)
    server.fault = None


def in_a_folder(tree, corpus, folder, job=raymt.train, *more):
    """Return the modules that the same config gives without a bucket."""
    places = f"output={folder}", f"data.root={corpus}", f"data.cache={corpus / 'cache'}"
    return toy.modules_of(job(tree, [*places, "tracking.enabled=false", *more]))


def interrupt(tree, after, job=None):
    """Fail in the step that follows `after`, and let the upload of the step before it end."""
    toy.interrupt(tree, after, job)
    until(lambda: after - 1 in [x["step"] for x in toy.events(mirror(tree["output"]), "saved")])


def test_a_run_resumes_on_an_empty_disk_to_the_weights_of_a_folder(bucket, corpus, tmp_path, said):
    names = [f"{split}.{code}" for split in ("train", "valid") for code in ("en", "de", "uk")]
    bucket.client.pipe({f"{bucket.uri}/text/{x}": (corpus / x).read_bytes() for x in names})
    data = {"root": f"{bucket.uri}/text", "valid": ["valid.{lang}"]}
    tree = bucket.config(corpus, data=data, train={"validate_every": 2}, decode={"beam": 1})
    interrupt(tree, 3)

    bucket.fresh_node()
    said.clear()
    run = raymt.train(tree)
    assert [event["step"] for event in toy.events(run, "resumed")] == [2]
    assert "Tokenising" not in said.text  # the cache is in the bucket too
    assert "raymt-buckets" not in said.text
    assert not [path for _, path in bucket.server.requests if path.endswith(".uk")]
    assert bucket.files("runs/a/model/modules") == in_a_folder(tree, corpus, tmp_path / "plain")
    assert {key.split("/")[0] for key in bucket.keys("runs/a")} == {
        *(".lease", "run.json", "config.yaml", "outline.json", "events.jsonl"),
        *("checkpoints", "model", "vocabularies"),
    }

    bucket.fresh_node()
    assert raymt.train(tree).scores == run.scores != []
    assert raymt.evaluate(f"{bucket.uri}/runs/a").directions[0].bleu == run.scores[0].bleu


def test_a_model_in_a_bucket_translates_as_its_folder_does(bucket, trained, corpus):
    bucket.put(trained.folder / "model", "m")
    lines = toy.lines(corpus / "test.en")[:3]
    expected = raymt.Translator(trained).translate(lines, "en", "de")
    for name in (f"{bucket.uri}/m/", Path(f"{bucket.uri}/m")):
        bucket.server.requests.clear()
        assert raymt.Translator(name).translate(lines, "en", "de") == expected
    assert not [path for _, path in bucket.server.requests if path.endswith(".safetensors")]
    with pytest.raises(RaymtError, match=f"^{bucket.uri}/other does not exist"):
        raymt.Translator(f"{bucket.uri}/other")


def test_corpora_are_found_by_wildcard_pair_and_archive(bucket, corpus, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "c.zip", "w") as packed:
        for code in ("en", "de"):
            packed.write(corpus / f"test.{code}", f"test.{code}")
            text = (corpus / f"test.{code}").read_bytes()
            bucket.client.pipe(f"{bucket.uri}/ü [1]/x/t.de-en.{code}", text)
    bucket.client.pipe(f"{bucket.uri}/ü [1]/x/t.de-fr.fr", b"unwanted\n")
    bucket.client.put_file(str(archive), f"{bucket.uri}/c.zip")
    expected = list(raymt.read_corpus(str(corpus / "test.{lang}"), ["en", "de"]))
    for path in ("ü [1]/*/t.{pair}.{lang}", "c.zip", "c.zip/test.{lang}"):
        assert list(raymt.read_corpus(f"{bucket.uri}/{path}", ["en", "de"])) == expected
    assert not [x for method, x in bucket.server.requests if method == "GET" and x.endswith(".fr")]
    with pytest.raises(RaymtError, match=f"Cannot find {bucket.uri}/none.en"):
        list(raymt.read_corpus(f"{bucket.uri}/none.{{lang}}", ["en", "de"]))


def test_a_copy_follows_its_object_and_no_key_leaves_the_mirror(bucket):
    folder = mirror(f"{bucket.uri}/f")
    bucket.client.pipe({f"{bucket.uri}/f/a": b"1", f"{bucket.uri}/f2": b"a neighbour"})
    bucket.client.call_s3("put_object", Bucket=bucket.uri[5:], Key="f/sub/", Body=b"")
    bucket.client.call_s3("put_object", Bucket=bucket.uri[5:], Key="f/x/../../out", Body=b"")
    assert transfers.fetch_folder(folder)
    assert toy.files_of(folder.parent) == {"f/a": b"1"}
    bucket.client.pipe(f"{bucket.uri}/f/a", b"2")
    assert transfers.fetch(folder / "a").read_bytes() == b"2"
    (folder / "a").write_bytes(b"spoiled")
    assert transfers.fetch(folder / "a").read_bytes() == b"2"
    bucket.client.rm_file(f"{bucket.uri}/f/a")
    transfers.send(folder / "a")
    assert bucket.client.cat_file(f"{bucket.uri}/f/a") == b"2"


def test_one_of_several_writers_gets_the_lease_and_a_dead_one_loses_it(bucket, monkeypatch):
    monkeypatch.setattr(lease, "_TERM", 600)
    folder = mirror(f"{bucket.uri}/run")
    everyone = threading.Barrier(3)

    def together(method, _):
        if method == "PUT":
            everyone.wait(60)

    bucket.server.fault = together
    with ThreadPoolExecutor(3) as pool:
        tries = [pool.submit(lease.take_lease, folder) for _ in range(3)]
    bucket.server.fault = None
    (first,) = [one.result() for one in tries if not one.exception()]
    assert all("Another run is writing" in str(x.exception()) for x in tries if x.exception())

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lease.take_lease, folder)
        until(lambda: first.renew() or second.done())
    assert f"Another run is writing to {name_of(folder)}." in str(second.exception())

    monkeypatch.setattr(lease, "_TERM", 0.1)
    lease.take_lease(folder).check()
    first.renew()
    with pytest.raises(RaymtError, match="has taken over"):
        first.check()

    second = lease.take_lease(folder)
    bucket.client.rm(f"{bucket.uri}/run", recursive=True)
    second.renew()
    assert bucket.keys("run") == []


@pytest.mark.parametrize("hanging_method", ["GET", "PUT"])
def test_a_lease_request_that_hangs_is_cancelled(bucket, monkeypatch, hanging_method):
    holder, finished = lease.take_lease(mirror(f"{bucket.uri}/run")), threading.Event()
    holder.renew()  # creates the client, which must not count towards the short timeout
    monkeypatch.setattr(lease, "_REQUEST_TIMEOUT", 1, raising=False)
    bucket.server.requests.clear()
    bucket.server.fault = lambda method, _: method == hanging_method and finished.wait(20) and 500
    started = time.monotonic()
    with suppress(RaymtError):
        holder.renew()
    holder.release()
    elapsed_seconds = time.monotonic() - started
    finished.set()
    assert hanging_method in dict(bucket.server.requests)
    assert elapsed_seconds < 10


def test_a_renewals_requests_time_out_within_the_term():
    assert lease.RENEWAL + 3 * lease._REQUEST_TIMEOUT < lease._TERM  # two reads and a write


def test_a_lease_adds_a_version_only_for_a_contender(bucket):
    bucket.client.make_bucket_versioned(name := bucket.uri.removeprefix("s3://"))
    holder = lease.take_lease(run := mirror(f"{bucket.uri}/run"))

    def renew_and_count_versions():
        for _ in range(5):
            holder.renew()
        return len(bucket.client.call_s3("list_object_versions", Bucket=name)["Versions"])

    assert renew_and_count_versions() == 1
    with ThreadPoolExecutor(1) as pool:
        contender = pool.submit(lease.take_lease, run)
        until(lambda: holder.renew() or contender.done())
    assert "Another run is writing" in str(contender.exception())
    assert renew_and_count_versions() == 3  # with the challenge and its answer


def test_stored_events_grow_linearly_and_outlast_a_lost_driver(bucket, monkeypatch):
    bucket.client.make_bucket_versioned(name := bucket.uri.removeprefix("s3://"))
    senders, expected = [], b""
    monkeypatch.setattr(
        bucket_run, "Follower", lambda send, _: senders.append(send) or mock.Mock(spec=Follower)
    )
    holder = lease.take_lease(run := create_run_mirror(bucket))
    with bucket_run.sending_logs(holder):  # with no last call, as when the driver is killed
        for number in range(24):
            expected += b"%40000d\n" % number
            RunFolder(run).events.write_bytes(expected)
            senders[0]()
    holder.release()
    versions = bucket.client.call_s3("list_object_versions", Bucket=name)["Versions"]
    assert sum(version["Size"] for version in versions) < 2 * len(expected)

    bucket.fresh_node()
    bucket_run.refresh(run := create_run_mirror(bucket))
    assert RunFolder(run).events.read_bytes() == expected
    with bucket_run.holding(run, 0):
        assert bucket.client.cat_file(f"{bucket.uri}/run/events.jsonl") == expected
        assert bucket.keys("run/.events") == []


def test_a_commands_end_leaves_all_events_in_one_object(bucket, monkeypatch):
    monkeypatch.setattr(bucket_run, "_LOGS_EVERY", 0.05)
    with bucket_run.holding(run := create_run_mirror(bucket), 0):
        until(lambda: EventLog(run).write("step") or bucket.keys("run/.events"), 30)
    assert bucket.keys("run/.events") == []
    assert bucket.files("run")["events.jsonl"] == RunFolder(run).events.read_bytes()


def create_run_mirror(bucket):
    (run := mirror(f"{bucket.uri}/run")).mkdir(parents=True)
    return run


@pytest.mark.parametrize("status", [None, 500], ids=["delayed", "retried"])
@pytest.mark.parametrize("operation", ["create", "replace", "replace-large", "write", "delete"])
def test_a_former_holders_request_leaves_the_successors_object(
    bucket, tmp_path, monkeypatch, operation, status
):
    run, uri = create_run_mirror(bucket), f"{bucket.uri}/run/weights"
    (source := tmp_path / "source").write_bytes(b"former")
    if operation != "create":
        bucket.client.pipe(uri, b"original")
    if operation == "replace-large":
        monkeypatch.setattr(fencing, "_MAX_REPLACED_BYTES", 1)

    def take_over(method, path):
        if method in ("PUT", "DELETE") and path.endswith("/weights"):
            bucket.server.fault = None
            bucket.client.pipe({f"{bucket.uri}/run/.lease/99": b"another", uri: b"successor"})
            return status

    bucket.server.fault = take_over
    with pytest.raises(RaymtError, match="has taken over"), bucket_run.holding(run, 0):
        if operation == "delete":
            transfers.remove([run / "weights"])
        elif operation == "write":
            transfers.write(run / "weights", b"former")
        else:
            transfers.in_background(lambda: transfers.upload(source, run / "weights")).result()
    assert bucket.client.cat_file(uri) == b"successor"


@pytest.mark.parametrize("max_replaced_bytes", [1, 100])
def test_a_holder_overwrites_a_former_holders_late_write(
    bucket, tmp_path, monkeypatch, max_replaced_bytes
):
    monkeypatch.setattr(fencing, "_MAX_REPLACED_BYTES", max_replaced_bytes)
    run, uri = create_run_mirror(bucket), f"{bucket.uri}/run/weights"
    (source := tmp_path / "source").write_bytes(b"successor")

    def write_first(method, path):
        if method == "PUT" and path.endswith("/weights"):
            bucket.server.fault = None
            bucket.client.pipe(uri, b"former")

    bucket.server.fault = write_first
    with bucket_run.holding(run, 0):
        transfers.upload(source, run / "weights")
    assert bucket.client.cat_file(uri) == b"successor"


def test_a_former_holders_late_manifest_does_not_replace_the_model(bucket):
    model = {"manifest.json": b"current", "modules/a": b"current"}
    bucket.client.pipe({f"{bucket.uri}/run/model/{name}": x for name, x in model.items()})
    bucket.client.pipe(f"{bucket.uri}/run/.incoming/modules/a", b"former")
    run = create_run_mirror(bucket)
    for _ in range(2):
        with bucket_run.holding(run, 0):
            assert toy.files_of(run / "model") == bucket.files("run/model") == model
            bucket.client.pipe(f"{bucket.uri}/run/.incoming/manifest.json", b"former")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output={uri}", "is a whole bucket"),
        ("output={uri}/../x", "leads out of its bucket"),
        ("output=s3://key:secret@bucket/run", "with no key, port or query"),
        ("output={uri}-not/run", "There is no bucket s3://b"),
        ("output={uri}/mine", "/mine exists and is not a run folder"),
        ("cluster.scratch={uri}/scratch", "cannot lie in a bucket"),
        ("tracking.uri={uri}/mlflow.db", "cannot lie in a bucket"),
    ],
)
def test_a_wrong_place_is_refused(bucket, corpus, override, message):
    bucket.client.pipe(f"{bucket.uri}/mine/notes.txt", b"the user's")
    tree = bucket.config(corpus, tracking={"enabled": True})
    with pytest.raises(RaymtError, match=message) as error:
        raymt.train(tree, [override.format(uri=bucket.uri)])
    assert "secret" not in str(error.value)
    assert bucket.client.find(bucket.uri) == [f"{bucket.uri[5:]}/mine/notes.txt"]


def test_a_refusal_is_not_retried_and_a_passing_fault_is(bucket):
    file = mirror(f"{bucket.uri}/file")
    bucket.server.fault = lambda *_: 403
    with pytest.raises(RaymtError, match=f"Access to {bucket.uri}/file is refused"):
        transfers.write(file, b"x")
    assert len(bucket.server.requests) == 1
    statuses = iter([500, 503, 500, 500])  # more than the client tries by itself
    bucket.server.fault = lambda *_: next(statuses, None)
    transfers.write(file, b"x")
    assert transfers.read(file) == b"x"


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (400, "ExpiredToken", "credentials have expired"),
        (400, "InvalidToken", "credentials have expired or are invalid"),
        (403, "RequestTimeTooSkewed", "clock differs"),
        (403, "AllAccessDisabled", "settings of the bucket or its account"),
        (403, "AccessDenied", "Give credentials"),
    ],
)
def test_a_refusal_names_its_cause_at_once(bucket, monkeypatch, status, code, advice):
    monkeypatch.setenv("RAYMT_BUCKET_PATIENCE", "3")
    file = mirror(f"{bucket.uri}/file")
    bucket.server.fault = lambda *_: (status, code)
    for request in (transfers.fetch, transfers.listing, lambda path: transfers.write(path, b"x")):
        with pytest.raises(RaymtError, match=rf"is refused \(.*{code}\).*{advice}"):
            request(file)


def test_a_multipart_upload_whose_id_is_lost_is_retried(bucket, tmp_path):
    with (source := tmp_path / "weights").open("wb") as file:
        file.truncate(size := 100 * 2**20)
    post_numbers = itertools.count(1)  # the first starts the upload, and the second completes it
    bucket.server.fault = lambda method, _: (
        method == "POST" and next(post_numbers) == 2 and (404, "NoSuchUpload")
    )
    transfers.upload(source, mirror(f"{bucket.uri}/weights"))
    assert bucket.client.size(f"{bucket.uri}/weights") == size
    assert next(post_numbers) == 5


def test_a_missing_object_is_an_answer_that_earns_the_usual_patience(bucket, monkeypatch):
    monkeypatch.setattr(store, "_answered", set())
    assert store.patience_for(bucket.uri) == 10
    assert transfers.read(mirror(f"{bucket.uri}/missing")) is None
    assert store.patience_for(bucket.uri) == 300


@pytest.mark.parametrize(("again", "seconds"), [(False, 10), (True, 300)])
def test_a_nodes_check_is_patient_at_a_restart(bucket, monkeypatch, again, seconds):
    retried = set()

    def ask_a_new_process(nodes, check, wait):
        monkeypatch.setattr(store, "_answered", set())
        bucket.server.fault = lambda *_: retried.add(store.patience_for(bucket.uri))
        assert check() is None
        assert wait > min(retried) == seconds
        return []

    monkeypatch.setattr(resources, "_nodes_with", list)
    monkeypatch.setattr(resources, "_ask", ask_a_new_process)
    resources.check_buckets({"output": mirror(f"{bucket.uri}/run")}, {}, 40, again)
    assert retried


@pytest.mark.parametrize("named_first", [False, True])
def test_a_damaged_checkpoint_is_skipped_unless_it_is_named(bucket, named_first):
    run, weights = f"{bucket.uri}/run", {2: b"whole", 4: b"damaged"}
    record = {"format": FORMAT, "files": {"weights": hashlib.sha256(b"whole").hexdigest()}}
    saved = {step: f"{run}/checkpoints/step-{step:06}" for step in weights}
    bucket.client.pipe(f"{run}/run.json", b"{}")
    for step, uri in saved.items():
        bucket.client.pipe(f"{uri}/weights", weights[step])
        bucket.client.pipe(f"{uri}/checkpoint.json", json.dumps(record).encode())
    expected = [(run, saved[2]), (saved[4], saved[4])]
    for given, origin in reversed(expected) if named_first else expected:
        assert download_model(given)[1] == origin


@slow
def test_a_listing_goes_past_a_thousand_keys(bucket):
    keys = [f"step-000001/{number}" for number in range(1100)] + ["step-000002/checkpoint.json"]
    bucket.client.pipe({f"{bucket.uri}/run/checkpoints/{key}": b"x" for key in keys})
    run = RunFolder(mirror(f"{bucket.uri}/run"))
    assert run.saved_steps() == [2]
    assert len(transfers.matching(run.checkpoint(1) / "*")) == 1100


@slow
def test_training_goes_on_during_an_upload_and_a_kill_then_loses_nothing(bucket, corpus, tmp_path):
    tree = bucket.config(corpus, train={"steps": 8})
    killed = threading.Event()

    def hang(method, path):
        if method == "PUT" and path.endswith("step-000004/optimisers/encoder/de.safetensors"):
            return killed.wait(180) and 500

    bucket.server.fault = hang
    with subprocess.Popen(toy.command("train", toy.save(tree, tmp_path / "c.yaml"))) as process:
        try:
            until(lambda: 6 in [x["step"] for x in toy.events(mirror(tree["output"]), "step")])
            bucket.fresh_node()
            with pytest.raises(RaymtError, match="Another run is writing"):
                raymt.train(tree)
            assert (
                raymt.info(tree["output"]).id
                == raymt.info(f"{tree['output']}/checkpoints/step-000002").id
            )
        finally:
            process.kill()
            killed.set()
    bucket.server.fault = None
    assert bucket.keys("runs/a/checkpoints/step-000004")
    bucket.client.pipe(f"{tree['output']}/checkpoints/step-000002/notes.txt", b"the user's")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "_TERM", 1)
        run = raymt.train(tree)
    assert [event["step"] for event in toy.events(run, "resumed")] == [2]
    assert bucket.files("runs/a/model/modules") == in_a_folder(tree, corpus, tmp_path / "plain")
    left = bucket.keys("runs/a/checkpoints")
    assert [key for key in left if key < "step-000006"] == ["step-000002/notes.txt"]


@slow
def test_a_store_that_stays_down_gives_an_error_and_the_run_resumes(
    bucket, corpus, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAYMT_BUCKET_PATIENCE", "1")
    monkeypatch.setattr(lease, "_TERM", 1)
    tree, down = bucket.config(corpus), []

    def fail_from_step_4(_, path):
        down.extend([path] * ("step-000004" in path))
        return down and 503

    bucket.server.fault = fail_from_step_4
    with pytest.raises(RaymtError, match=r"Cannot save step 4 in s3://.* has failed for \d+ s"):
        raymt.train(tree)
    numbers = itertools.count()
    bucket.server.fault = lambda *_: next(numbers) % 25 == 0 and 500  # it is still unwell
    monkeypatch.delenv("RAYMT_BUCKET_PATIENCE")
    bucket.fresh_node()
    assert toy.modules_of(raymt.train(tree)) == in_a_folder(tree, corpus, tmp_path / "plain")


@slow
def test_a_model_is_whole_while_a_longer_run_replaces_it(bucket, corpus, monkeypatch):
    tree = bucket.config(corpus)
    old = raymt.info(raymt.train(tree)).id
    bucket.client.pipe(notes := f"{tree['output']}/model/notes.txt", b"the user's")
    monkeypatch.setenv("RAYMT_BUCKET_PATIENCE", "0")

    def fault(method, path):
        if method == "PUT" and path.endswith("step-000008/checkpoint.json"):
            bucket.client.pipe(notes, b"edited in the meantime")
        return method == "PUT" and path.endswith("/model/modules/encoder/de.safetensors") and 500

    bucket.server.fault = fault
    with pytest.raises(RaymtError, match="has failed"):
        raymt.train(tree, ["train.steps=8"])
    bucket.server.fault = None

    bucket.fresh_node()
    assert raymt.Translator(tree["output"]).translate(["eins zwei"], "de", "en")
    new = raymt.info(tree["output"]).id
    assert raymt.info(raymt.train(tree, ["train.steps=8"])).id == new != old
    assert raymt.info(f"{tree['output']}/previous-models/{old}").id == old
    assert bucket.keys("runs/a/.incoming") == []
    assert bucket.client.cat_file(notes) == b"edited in the meantime"


@slow
def test_a_language_is_added_with_a_pivot_phase_and_no_credential_is_kept(
    bucket, trained, corpus, tmp_path, said
):
    bucket.put(trained.folder / "model", "base")
    train = {"bridge": "pivot", "steps": 8, "pivot_share": 0.5}
    tree = bucket.config(corpus, base=f"{bucket.uri}/base", languages=["en", "cs"], train=train)
    tree = toy.overlay(tree, {"tracking": {"enabled": True}, "cluster": {"offload": "disk"}})
    interrupt(tree, 7, raymt.add_language)
    expected = in_a_folder(
        tree, corpus, tmp_path / "p", raymt.add_language, f"base={trained.folder}"
    )
    bucket.client.rm(f"{bucket.uri}/base", recursive=True)  # the run has its own copy

    bucket.fresh_node()
    assert raymt.Translator(tree["output"]).translate(["jedna"], "cs", "fr")
    home = bucket.fresh_node()
    run = raymt.add_language(tree)
    assert len(toy.events(run, "made")) == 1
    assert bucket.files("runs/a/model/modules") == expected
    assert f"MLflow's database is on this machine: {home}/data/raymt/mlflow.db" in said.text
    assert f"go to {home}/cache/raymt/scratch" in said.text
    stored = [*bucket.files("runs").values(), *toy.files_of(home).values(), said.text.encode()]
    assert not [x for x in stored if s3.SECRET.encode() in x or s3.KEY.encode() in x]


@slow
def test_a_deleted_run_starts_anew_although_the_mirror_has_it(bucket, corpus):
    tree = bucket.config(corpus)
    raymt.train(tree)
    bucket.client.rm(f"{bucket.uri}/runs", recursive=True)
    run = raymt.train(tree, ["train.seed=7"])
    assert len(toy.events(run, "started")) == 1
    assert bucket.files("runs/a/model/modules") == toy.modules_of(run)
    assert bucket.keys("runs/.raymt-cache")


@slow
def test_a_run_that_is_taken_over_in_mid_save_deletes_nothing(bucket, corpus, monkeypatch):
    monkeypatch.setattr(lease, "_TERM", 0)
    tree, theirs = bucket.config(corpus), "checkpoints/step-000008/checkpoint.json"

    def take_over(method, path):
        if method == "PUT" and path.endswith("step-000002/checkpoint.json"):
            bucket.server.fault = None
            bucket.client.pipe(f"{tree['output']}/.lease/99", b"another")
            bucket.client.pipe(f"{tree['output']}/{theirs}", b"{}")

    bucket.server.fault = take_over
    with pytest.raises(RaymtError, match="has taken over"):
        raymt.train(tree)
    assert theirs in bucket.keys("runs/a")


@slow
@pytest.mark.parametrize("worker_count", [1, 2])
def test_a_run_that_is_taken_over_does_not_retry_over_a_checkpoint(bucket, corpus, worker_count):
    tree, expected = bucket.config(corpus, cluster={"workers": worker_count}), {}

    def take_over(method, path):
        _, _, name = path.partition("/checkpoints/step-000002/")
        if method == "PUT" and name and name not in expected:
            expected[name] = b"successor"
            bucket.client.pipe(f"{tree['output']}/.lease/99", b"another")
            bucket.client.pipe(f"s3:/{path}", expected[name])
            return 500

    bucket.server.fault = take_over
    with pytest.raises(RaymtError, match="has taken over"):
        raymt.train(tree)
    assert bucket.files("runs/a/checkpoints/step-000002") == expected != {}


@slow
def test_a_failed_upload_gets_a_second_try(bucket, corpus, monkeypatch):
    monkeypatch.setenv("RAYMT_BUCKET_PATIENCE", "0")
    statuses = iter([500] * 3)
    bucket.server.fault = lambda method, path: (
        method == "PUT" and path.endswith("step-000004/checkpoint.json") and next(statuses, None)
    )
    run = raymt.train(bucket.config(corpus))
    assert [event["step"] for event in toy.events(run, "saved")] == [2, 4, 6]
    assert next(statuses, None) is None


@slow
def test_a_damaged_checkpoint_is_skipped_but_a_full_disk_is_no_damage(bucket, corpus, monkeypatch):
    interrupt(tree := bucket.config(corpus), 5)
    saved = f"{tree['output']}/checkpoints/step-00000"
    bucket.client.pipe(f"{saved}4/modules/encoder/de.safetensors", b"damaged")
    bucket.fresh_node()
    assert raymt.info(tree["output"]).id == raymt.info(f"{saved}2").id

    def without_room(uri, file, download=transfers.download):
        if "/checkpoints/" in uri:
            raise OSError(errno.ENOSPC, "No space left on device")
        download(uri, file)

    with monkeypatch.context() as patch, pytest.raises(RaymtError, match="disk is full"):
        patch.setattr(transfers, "download", without_room)
        raymt.train(tree)
    assert [event["step"] for event in toy.events(raymt.train(tree), "resumed")] == [2]
