"""Run a function on several gloo ranks. The trainer needs no Ray, and these start far sooner."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
from torch import distributed

from raymt.training.collectives import World
from raymt.training.step import Step
from raymt.training.trainer import Trainer
from raymt.training.worker import Worker

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["raymt.training.trainer"])


def alone():
    return World(torch.device("cpu"))


def on_ranks(size, function, *arguments):
    """Return each rank's result of function(world, *arguments)."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(size, _CONTEXT, max_tasks_per_child=1) as pool,
    ):
        calls = [pool.submit(_join, r, size, folder, function, arguments) for r in range(size)]
        return [call.result() for call in calls]


def _join(rank, size, folder, function, arguments):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    store = distributed.FileStore(f"{folder}/store", size)
    patience = timedelta(seconds=120)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=patience
    )
    try:
        return function(World(torch.device("cpu"), together=True), *arguments)
    finally:
        distributed.destroy_process_group()


def train(world, plan):
    """Train, and return the rank's final weights."""
    trainer = Trainer(plan, world)
    trainer.run()
    return {name: module.flat.numpy() for name, module in trainer.worker.modules.items()}


def gradients(world, plan, step):
    found = Step(Worker(plan, world), step).gradients()
    return {name: gradient.numpy() for name, gradient in found.items()}


def collectives(world, plan):
    """Return the collectives that the rank issues in a whole run."""
    issued = []

    def spy(name):
        original = getattr(distributed, name)

        def call(*arguments, **options):
            assert "group" not in options
            size = arguments[0].numel() if name == "all_reduce" else None
            issued.append((name, size, str(arguments[name == "all_gather"].dtype)))
            return original(*arguments, **options)

        setattr(distributed, name, call)

    for name in ("all_reduce", "all_to_all_single", "all_gather"):
        spy(name)
    train(world, plan)
    return issued
