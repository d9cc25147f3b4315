"""The engine on a GPU. They use unittest, so that `python -m benchmarks.gpu` needs no pytest."""

import dataclasses
import os
import tempfile
import threading
import unittest
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import toy
from torch import distributed

from benchmarks.ranks import on_ranks
from raymt.config.schema import ModelSettings
from raymt.evaluation.scores import bleu
from raymt.model.cuda_graphs import CudaGraphPool
from raymt.model.forward import native_dtype
from raymt.training.collectives import World
from raymt.training.fast_path import check_fast_path, get_pool_factory
from raymt.training.step import Step
from raymt.training.trainer import Trainer
from raymt.training.worker import Worker

KIND = os.environ.get("RAYMT_TEST_DEVICE", "cuda")
DEVICE = torch.device("cuda", 0) if KIND == "cuda" else torch.device("cpu")
ARCHITECTURES = ("modular", "shared", "pairwise", "cpg")
EXACT = {"train": {"precision": "fp32", "schedule": "sequential"}, "model": {"dropout": 0.0}}


def gradients(world, plan):
    return {name: g.cpu().numpy() for name, g in Step(Worker(plan, world), 0).gradients().items()}


def collectives(world):
    """Each collective that a step uses, straight through torch, since one rank would skip them."""
    sent = torch.arange(4.0, device=world.device).bfloat16()
    received, gathered, total = torch.empty_like(sent), [torch.empty_like(sent)], sent.float()
    distributed.all_to_all_single(received, sent, [4], [4], async_op=True).wait()
    distributed.all_gather(gathered, sent)
    distributed.all_reduce(total)
    return distributed.get_backend(), [x.tolist() for x in (received, gathered[0], total)]


def losses(world, plan):
    Trainer(plan, world).run()
    return [event["loss"] for event in toy.events(plan.folder, "step")]


@unittest.skipUnless(KIND == "cpu" or torch.cuda.is_available(), "needs a GPU")
class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        toy.write_toy_corpus(cls.folder)

    def plan(self, make=toy.brief, **changes):
        defaults = {"cluster": {"kernels": "torch"}, "train": {"precision": "auto"}}
        changes = toy.overlay(defaults, changes)
        return toy.plan_of(make(self.folder, tempfile.mkdtemp(dir=self.folder), **changes))

    def train(self, plan, stop=None):
        trainer = Trainer(plan, World(DEVICE), bleu)
        with closing(trainer.worker):
            trainer.run(stop)
        return trainer

    def assert_same_losses(self, first, second):
        losses = ([e["loss"] for e in toy.events(t.plan.folder, "step")] for t in (first, second))
        torch.testing.assert_close(*losses, atol=2e-3, rtol=0)


class OnTheDevice(Case):
    def test_the_fast_path_agrees_with_the_plain_one(self):
        base = ModelSettings(width=512, heads=8, feed_forward=2048)
        for settings, pieces in (
            (base, 16_000),
            (ModelSettings(width=72, heads=3, rotary=True), 1001),
            *((ModelSettings(**variant), 1001) for variant in toy.VARIANTS.values()),
        ):
            for create_pool in {None, get_pool_factory(DEVICE)}:
                arguments = settings, pieces, DEVICE, native_dtype(DEVICE), 16, create_pool
                self.assertIsNone(check_fast_path(*arguments))

    def test_every_architecture_learns_to_translate(self):
        adapters = {"encoder_sharing": "all", "decoder_sharing": "all", "adapter_width": 8}
        for model in (*({"architecture": name} for name in ARCHITECTURES), adapters):
            plan = self.plan(toy.config, languages=["en", "de"], model=model, train={"steps": 400})
            self.train(plan)
            self.assertEqual(toy.events(plan.folder, "started")[0]["cuda_graphs"], KIND == "cuda")
            self.assertEqual(toy.events(plan.folder, "warning"), [])
            self.assertGreater(min(toy.events(plan.folder, "validated")[-1]["bleu"].values()), 60)

    @unittest.skipUnless(KIND == "cuda", "needs a GPU")
    def test_training_goes_on_eagerly_after_a_failed_capture(self):
        capture, expected = CudaGraphPool.capture, self.train(self.plan(**EXACT))

        def capture_a_read(pool, function):
            return capture(pool, lambda: (function(), torch.ones(1, device=DEVICE).item()))

        with mock.patch.object(CudaGraphPool, "capture", capture_a_read):
            trainer = self.train(self.plan(**EXACT))
        (warning,) = toy.events(trainer.plan.folder, "warning")
        self.assertIn("launch their kernels eagerly", warning["message"])
        self.assert_same_losses(trainer, expected)
        self.assert_same_losses(self.train(self.plan(**EXACT)), expected)

    def test_an_lstm_learns_the_toy_task(self):
        plan = self.plan(toy.config, languages=["en", "de"], model={"backbone": "lstm"})
        self.train(plan)
        self.assertLess(toy.events(plan.folder, "chosen")[0]["loss"], 0.5)
        samples = toy.events(plan.folder, "validated")[-1]["samples"]["en-de"]
        self.assertTrue(any(reference == found for _, reference, found in samples))

    def test_dropout_leaves_the_global_generators_alone(self):
        state = torch.cuda.get_rng_state if KIND == "cuda" else torch.get_rng_state
        before = state()
        for pack_tokens in (0, "auto"):
            plan = self.plan(cluster={"pack_tokens": pack_tokens})
            twice = [gradients(World(DEVICE), plan) for _ in range(2)]
            torch.testing.assert_close(*twice, atol=1e-4, rtol=1e-2)
        self.assertTrue(state().equal(before))

    def test_gradients_are_the_cpus(self):
        """Over enough steps to capture graphs, with teachers, and with frozen modules."""
        cases = [(name, "") for name in ARCHITECTURES]
        for architecture, frozen in [*cases, ("modular", "encoder/"), ("modular", "/de")]:
            train = {"accumulate": 3, "alignment": 0.5}
            changes = {"model": {"architecture": architecture}, "train": train}
            plan = self.plan(**toy.overlay(EXACT, changes))
            trainable = {name for name in plan.trainable if not (frozen and frozen in name)}
            plan = dataclasses.replace(plan, trainable=frozenset(trainable))
            workers = [Worker(plan, World(device)) for device in (DEVICE, torch.device("cpu"))]
            with closing(workers[0]):
                for number in range(plan.settings.steps):
                    actual, expected = (Step(worker, number).gradients() for worker in workers)
                    torch.testing.assert_close(
                        actual, expected, atol=1e-4, rtol=1e-2, check_device=False
                    )

    def test_offloading_and_resuming_change_nothing(self):
        resident = self.train(self.plan(**EXACT))
        for offload in ("none", "host", "disk"):
            plan, stop = self.plan(**EXACT, cluster={"offload": offload}), threading.Event()
            stop.set()
            self.train(plan, stop)
            self.assert_same_losses(self.train(plan), resident)


@unittest.skipUnless(find_spec("deepspeed") and KIND == "cuda", "needs DeepSpeed and a GPU")
class WithDeepSpeed(Case):
    def test_deepspeed_agrees_with_torch(self):
        ours = self.train(self.plan(**EXACT))
        for offload, name in (("none", "FusedAdam"), ("host", "DeepSpeedCPUAdam")):
            theirs = self.train(self.plan(**EXACT, cluster={"kernels": "auto", "offload": offload}))
            if theirs.worker.optimiser_warning:
                self.skipTest(theirs.worker.optimiser_warning)
            self.assertEqual(theirs.worker.optimiser.name, name)
            self.assert_same_losses(theirs, ours)


class InGroups(Case):
    def test_a_group_of_one_rank(self):
        ((backend, results),) = on_ranks(1, KIND, collectives)
        self.assertEqual(backend, "nccl" if KIND == "cuda" else "gloo")
        self.assertEqual(results, [[0, 1, 2, 3]] * 3)

    def test_two_gloo_ranks_on_one_device_train_as_one(self):
        changes = {"train": {"accumulate": 2}, "cluster": {"replicas": "never"}}
        found, _ = on_ranks(2, KIND, losses, self.plan(**changes), one_gpu=True)
        expected = losses(World(DEVICE), self.plan(**changes))
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0)

    @unittest.skipUnless(torch.cuda.device_count() > 1, "needs two GPUs")
    def test_two_workers_give_the_gradients_of_one(self):
        plan = self.plan(**EXACT)
        first, second = on_ranks(2, KIND, gradients, plan)
        expected = gradients(World(DEVICE), plan)
        torch.testing.assert_close(first | second, expected, atol=1e-4, rtol=1e-2)
