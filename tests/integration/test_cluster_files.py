"""The files in cluster/, which cannot run on one machine, pass their schemas and linters."""

import re
import shlex
import shutil
import subprocess

import pytest
import toy
import yaml
from clusters import FILES, PATH


def lint(tool, *files):
    if not shutil.which(tool, path=PATH):
        pytest.skip(f"needs {tool}")
    subprocess.run([tool, *files], check=True, env={"PATH": PATH})


def read(name):
    return yaml.safe_load((FILES / name).read_text())


def test_the_scripts():
    lint("shellcheck", *FILES.glob("*.sh"), *FILES.parent.glob("scripts/*.sh"))


def test_the_dockerfile():
    lint("hadolint", FILES / "Dockerfile")


def test_the_image_has_the_programs_that_the_autoscaler_calls():
    (packages,) = re.findall(r"apt-get install (.*)", (FILES / "Dockerfile").read_text())
    assert {"openssh-client", "rsync"} <= set(packages.split())


@pytest.mark.parametrize("script", ["local-head.sh", "slurm.sh"])
@pytest.mark.parametrize("bootstrap_config", [None, "max_workers: 2\n"])
def test_ray_starts_with_the_users_home(tmp_path, script, bootstrap_config):
    stubs = {
        "ray": f'echo "$HOME" >{tmp_path}/ray-home',
        "raymt": f"until [ -s {tmp_path}/ray-home ]; do sleep 0.1; done",
        "scontrol": "echo 127.0.0.1",
        "seq": "",  # skips the wait for the head's port
        "srun": 'shift 4; exec "$@"',
    }
    for name, command in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)
    (home := tmp_path / "home").mkdir()
    if bootstrap_config:
        (home / "ray_bootstrap_config.yaml").write_text(bootstrap_config)
    slurm_variables = ("JOB_ID", "JOB_NODELIST", "CPUS_PER_TASK", "GPUS_ON_NODE")
    variables = {f"SLURM_{name}": "1" for name in slurm_variables}
    variables |= {"HOME": str(home), "PATH": f"{tmp_path}:{PATH}"}
    subprocess.run(["bash", FILES / script, "train", "c"], env=variables, check=True, timeout=60)
    assert (tmp_path / "ray-home").read_text() == f"{home}\n"
    assert (home / "ray_bootstrap_config.yaml").read_text() == (bootstrap_config or "{}\n")


def test_the_rayservice_serves_the_rayjobs_output():
    job, service = read("rayjob.yaml")["spec"], read("rayservice.yaml")["spec"]
    (application,) = yaml.safe_load(service["serveConfigV2"])["applications"]
    assert f"output={application['args']['model']}" in shlex.split(job["entrypoint"])
    trainer, replica = (
        cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]
        for cluster in (job["rayClusterSpec"], service["rayClusterConfig"])
    )
    assert trainer["envFrom"][0] in replica["envFrom"]


def test_the_autoscaler_config():
    from ray.autoscaler._private.util import validate_config

    validate_config(read("autoscaler.yaml"))
    kinds = read("autoscaler.yaml")["available_node_types"].values()
    assert all(kind["node_config"]["ImageId"] for kind in kinds)  # Ray's default is too old
    with pytest.raises(Exception, match="max_worker"):
        validate_config(read("autoscaler.yaml") | {"max_worker": 1})


def test_the_rayjobs_pods_and_command():
    from kubernetes_validate import ValidationError, validate

    spec = read("rayjob.yaml")["spec"]
    cluster = spec["rayClusterSpec"]
    assert f"ray=={cluster['rayVersion']}" in (FILES.parent / "constraints.txt").read_text()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, **group["template"]}
        validate(pod, "1.34", strict=True)
    with pytest.raises(ValidationError):
        validate(pod | {"spec": pod["spec"] | {"volume": []}}, "1.34", strict=True)
    config = toy.load_config(
        FILES.parent / "configs/multi30k/joint.yaml", shlex.split(spec["entrypoint"])[3:]
    )
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert config.cluster.workers == gpus * group["replicas"]
