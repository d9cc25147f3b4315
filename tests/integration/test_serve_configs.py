"""The configs for Ray Serve pass their schemas, and wrong `args` are refused with their cure."""

from types import SimpleNamespace

import pytest
import yaml
from clusters import FILES

from raymt import RaymtError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.serve")


def read(name):
    return yaml.safe_load((FILES / name).read_text())


def build(args):
    from raymt.serving import ray_serve  # which imports Ray, so not while tests are collected

    return ray_serve.build(args)


@pytest.mark.parametrize("name", ["serve.yaml", "rayservice.yaml"])
def test_the_serve_config_builds_the_deployment_that_it_names(name):
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    tree = read(name)
    if "spec" in tree:
        tree = yaml.safe_load(tree["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema.model_validate(tree).applications
    (deployment,) = application.deployments
    built = import_attr(application.import_path)(application.args)
    assert built._bound_deployment.name == deployment.name
    assert deployment.num_replicas > 1
    # What is open to the network asks for a key.
    assert tree["http_options"]["host"] == "127.0.0.1" or application.args["require_key"]


def test_the_rayservices_pods_hold_one_replica_each():
    from kubernetes_validate import validate

    spec = read("rayservice.yaml")["spec"]
    cluster = spec["rayClusterConfig"]
    assert f"ray=={cluster['rayVersion']}" in (FILES.parent / "constraints.txt").read_text()
    (workers,) = cluster["workerGroupSpecs"]
    for group in (cluster["headGroupSpec"], workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, **group["template"]}
        validate(pod, "1.34", strict=True)
    (deployment,) = yaml.safe_load(spec["serveConfigV2"])["applications"][0]["deployments"]
    (container,) = workers["template"]["spec"]["containers"]
    assert deployment["num_replicas"] == workers["replicas"]
    assert deployment["ray_actor_options"]["num_cpus"] == int(
        container["resources"]["limits"]["cpu"]
    )


def test_rays_limits_follow_the_servers():
    args = {"model": "/m", "max_requests": 300, "drain": 90, "pattern": ["x+"]}
    config = build(args)._bound_deployment._deployment_config
    assert config.max_ongoing_requests > 300
    assert (config.max_queued_requests, config.backpressure_config.status_code) == (300, 429)
    assert config.graceful_shutdown_timeout_s == 90


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max-texts": 5}, "args.max-texts is unknown. Did you mean 'max_texts'?"),
        ({"port": 80}, "Set http_options.port."),
        ({"api_key": "secret"}, "Set RAYMT_API_KEY on each node"),
        ({"beam": "wide"}, "args.beam cannot be 'wide'. Input should be a valid integer"),
        ({"allow_origin": "*"}, "args.allow_origin cannot be '*'. Input should be a list."),
        ({"max_requests": 0}, "args.max_requests must be above 0"),
        ({"require_key": "no"}, "args.require_key must be true or false."),
        ({"model": None}, "args.model is missing."),
    ],
)
def test_wrong_args_are_refused(args, message):
    with pytest.raises(RaymtError) as caught:
        build({"model": "/m"} | args)
    assert message in str(caught.value)
    assert "secret" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # only Ray awaits `__del__`
def test_a_replica_without_a_key_does_not_start_if_one_is_required(monkeypatch):
    from raymt.serving.ray_serve import _Replica

    monkeypatch.delenv("RAYMT_API_KEY", raising=False)
    with pytest.raises(RaymtError, match="this node has no API key"):
        _Replica({"model": "/m"}, require_key=True)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_replica_behind_a_public_proxy_needs_a_key_or_allow_anonymous(monkeypatch):
    from ray.serve.config import HTTPOptions

    from raymt.serving import ray_serve

    client = SimpleNamespace(http_config=HTTPOptions(host="0.0.0.0"))
    monkeypatch.setattr(ray_serve, "_get_global_client", lambda: client)
    monkeypatch.delenv("RAYMT_API_KEY", raising=False)
    with pytest.raises(RaymtError, match=r"http_options\.host is 0\.0\.0\.0, and this node has no"):
        ray_serve._Replica({"model": "/m"}, require_key=False)
    ray_serve._Replica({"model": "/m", "allow_anonymous": True}, require_key=False)
    client.http_config = HTTPOptions(host="127.0.0.1")
    ray_serve._Replica({"model": "/m"}, require_key=False)
