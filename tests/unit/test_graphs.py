"""The packed path's CUDA graphs without a GPU. Triton's interpreter runs their kernels."""

import dataclasses
import itertools
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import toy
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton_process import needs_triton, run_in_process

from benchmarks.updates import with_cluster
from raymt.config.schema import ModelSettings
from raymt.data.vocabulary import SpecialIds
from raymt.training import fast_path
from raymt.training.step import Step
from raymt.training.worker import Worker

pytestmark = needs_triton

SMALL = {"width": 16, "heads": 1, "feed_forward": 16}
SEQUENTIAL = {"schedule": "sequential", "batch_tokens": 50, "accumulate": 2}


def create_plan(corpus, output, frozen="", **changes):
    tree = toy.config(Path(corpus), output, model=SMALL, train=SEQUENTIAL)
    plan = toy.plan_of(toy.overlay(tree, changes))
    trainable = {name for name in plan.trainable if not (frozen and frozen in name)}
    # No kernel may assume raymt's own ids, and none may keep one language's for the next.
    orders = itertools.cycle([SpecialIds(2, 3, 0, 1), SpecialIds(1, 0, 3, 2)])
    plan.architecture.special_ids = dict(zip(plan.vocabularies, orders, strict=False))
    return dataclasses.replace(plan, trainable=frozenset(trainable))


def reduce_program_count():
    """Run fewer programs on fewer rows, since each costs the interpreter milliseconds."""
    from raymt.model.kernels import gpu
    from raymt.model.paths import graphed

    graphed.OCCURRENCES_TO_CAPTURE = 1
    gpu._SMALL_ATTENTION, gpu._LOSS_BLOCK = {"BLOCK": 128, "STEP": 128}, 512


def create_graphed_worker(plan, world=None, create_pool=None):
    from benchmarks.stand_in import RerunPool, emulate_gpu

    reduce_program_count()
    with emulate_gpu(create_pool or RerunPool):
        worker = Worker(plan, world or ranks.alone())
    assert worker.packing.uses_graphs
    return worker


def assert_plain_gradients(worker, steps):
    plain = Worker(with_cluster(worker.plan, pack_tokens=0), ranks.alone())
    for number in steps:
        graphed_step, plain_step = Step(worker, number), Step(plain, number)
        actual, expected = graphed_step.gradients(), plain_step.gradients()
        assert expected
        torch.testing.assert_close(actual, expected, atol=2e-6, rtol=1e-4)
        torch.testing.assert_close(graphed_step.losses.sum(), plain_step.losses.sum())


class Recorder(TorchDispatchMode):
    """Records each torch operation and Triton launch with its scalars and its tensors' addresses.

    A tensor that is created meanwhile has its number in the order of creation for an address, since
    a graph's pool gives it the same address in every replay.
    """

    def __init__(self):
        super().__init__()
        self.entries, self._numbers, self._alive = [], {}, []

    def _describe(self, value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        address = value.untyped_storage().data_ptr()
        origin = self._numbers.setdefault(address, f"static {address}")
        return f"{origin}+{value.storage_offset()} {value.shape} {value.stride()} {value.dtype}"

    def record(self, name, *arguments):
        self._alive.append(arguments)
        self.entries.append((name, tree_map(self._describe, arguments)))

    def __torch_dispatch__(self, function, _, arguments, options=None):
        self.record(str(function), arguments, options)
        self._alive.append(result := function(*arguments, **options or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._numbers.setdefault(tensor.untyped_storage().data_ptr(), len(self.entries))
        return result


def compare_launches(corpus, output, model):
    from triton.runtime.interpreter import InterpretedFunction

    from benchmarks.stand_in import RerunPool

    recorders, launch = [], InterpretedFunction.run

    class RecordingPool(RerunPool):
        def capture(self, function):
            def replay():
                def record_launch(kernel, *arguments, **options):
                    recorders[-1].record(kernel.fn.__name__, arguments, options)
                    with _disable_current_modes():
                        launch(kernel, *arguments, **options)

                patch = mock.patch.object(InterpretedFunction, "run", record_launch)
                with recorders[-1], patch:
                    function()

            return replay

    plan = create_plan(corpus, output, model=model | {"dropout": 0.1})
    assert len(set(plan.architecture.sizes.values())) > 1 or "shared" in plan.vocabularies
    worker, directions = create_graphed_worker(plan, create_pool=RecordingPool), set()
    for number in (0, 4):
        recorders.append(Recorder())
        for slot in itertools.chain(*worker.packing.path._slots.values()):
            for by_rows in slot.graphs.values():
                del by_rows[min(by_rows)]  # so that the second pack captures its own graphs
        (step := Step(worker, number)).gradients()
        directions.update(enumerate(step.packs[0].task.direction))
    assert len(directions) == 4
    first, second = (recorder.entries for recorder in recorders)
    for actual, expected in zip(first, second, strict=True):
        assert actual == expected, (actual, expected)
    names = {name for name, _ in first}
    assert {"cross_entropy", "embed_backward", "aten.mm.default"} <= names
    assert not {"aten._local_scalar_dense.default", "aten.lift_fresh.default"} & names


@pytest.mark.parametrize(
    "model",
    [
        {},
        pytest.param({"architecture": "shared"}, marks=pytest.mark.slow),
        pytest.param(
            {"architecture": "cpg"} | toy.VARIANTS["post-norm"] | toy.VARIANTS["relative"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["modular", "shared", "cpg-variants"],
)
def test_packs_of_different_languages_issue_identical_launches(corpus, tmp_path, model):
    run_in_process(compare_launches, str(corpus), str(tmp_path), model, interpret=True)


def compare_gradients(corpus, output, changes):
    worker = create_graphed_worker(create_plan(corpus, output, **changes))
    assert_plain_gradients(worker, [0])
    shape_count = worker.packing.path.count_shapes()
    assert_plain_gradients(worker, [4])  # other languages on both sides
    assert worker.packing.path.count_shapes() == shape_count


CASES = {
    "shared": {"model": {"architecture": "shared"}, "train": {"alignment": 0.5}},
    "pairwise": {"model": {"architecture": "pairwise", "tied_output": False}},
    "cpg": {"model": {"architecture": "cpg"}, "train": {"alignment": 0.5}},
    "frozen-encoders": {"frozen": "encoder/"},
    "frozen-embeddings-offloaded": {"frozen": "embedding/", "cluster": {"offload": "disk"}},
    "adapters": {
        "frozen": "decoder/0",
        "model": {"encoder_sharing": "all", "decoder_sharing": "all", "adapter_width": 4},
    },
    "variants": {"model": toy.VARIANTS["post-norm"] | toy.VARIANTS["relative"]},
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (name != "shared")) for name in CASES]
)
def test_staged_gradients_equal_the_plain_paths(corpus, tmp_path, case):
    run_in_process(compare_gradients, str(corpus), str(tmp_path), CASES[case], interpret=True)


def exceed_bounds(corpus, output):
    from raymt.model.paths import graphed

    graphed.MAX_SHAPES = 1
    plan = create_plan(corpus, output, train={"accumulate": 6})
    worker, capacities = create_graphed_worker(plan), []
    for pack_tokens in (50, 300, 50):  # the slots grow, and then small packs are padded to them
        worker.packing = dataclasses.replace(worker.packing, tokens=pack_tokens)
        step = Step(worker, 0)
        if pack_tokens == 50:
            step.inputs = dataclasses.replace(step.inputs, waves=[[0]])
        gradients = step.gradients()
        capacities.append((worker.packing.path._slots["decoder"][0].capacity, gradients))
        assert worker.packing.path.count_shapes() == 2  # each side's largest
    (small, expected), (large, _), (last, actual) = capacities
    assert small < large == last
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=1e-4)


@pytest.mark.slow
def test_slots_grow_and_packs_are_padded_once_the_graphs_reach_their_bound(corpus, tmp_path):
    run_in_process(exceed_bounds, str(corpus), str(tmp_path), interpret=True)


def compute_rank_gradients(world, plan):
    worker = create_graphed_worker(plan, world)
    gradients = {name: grad.numpy() for name, grad in Step(worker, 0).gradients().items()}
    return gradients, len(worker.packing.path._slots["encoder"])


def compare_two_workers(corpus, output):
    changes = {"train": {"schedule": "rounds"}, "cluster": {"replicas": "never"}}
    plan = create_plan(corpus, output, **changes)
    (first, slots), (second, more_slots) = ranks.on_ranks(2, compute_rank_gradients, plan)
    assert max(slots, more_slots) > 1  # encoders of different languages were in flight together
    expected = ranks.gradients(ranks.alone(), with_cluster(plan, pack_tokens=0), 0)
    torch.testing.assert_close(first | second, expected, atol=2e-6, rtol=1e-4)


@pytest.mark.slow
def test_two_workers_keep_each_packs_activations_apart(corpus, tmp_path):
    run_in_process(compare_two_workers, str(corpus), str(tmp_path), interpret=True)


def check_with_a_stale_scalar():
    from benchmarks.stand_in import RerunPool
    from raymt.model.paths import graphed

    reduce_program_count()
    first_scalars, get_scalars = [], graphed.get_loss_scalars

    def get_stale_scalars(*arguments):
        first_scalars.append(get_scalars(*arguments))
        return first_scalars[0]

    arguments = ModelSettings(**SMALL), 50, torch.device("cpu"), torch.float32, 0, RerunPool
    with mock.patch.object(fast_path, "has_gpu_kernels", lambda _: True):
        assert fast_path.check_fast_path(*arguments) is None
        with mock.patch.object(graphed, "get_loss_scalars", get_stale_scalars):
            assert fast_path.check_fast_path(*arguments).startswith("its ")


@pytest.mark.slow
def test_the_startup_check_finds_a_value_that_a_graph_keeps_from_its_capture():
    run_in_process(check_with_a_stale_scalar, interpret=True)


def fail_a_later_capture(corpus, output):
    from benchmarks.stand_in import RerunPool

    class FailingPool(RerunPool):
        capture_count = 0

        def capture(self, function):
            FailingPool.capture_count += 1
            if FailingPool.capture_count == 5:  # the decoder's first, with an encoder in flight
                raise torch.OutOfMemoryError("CUDA out of memory")
            return function

    worker = create_graphed_worker(create_plan(corpus, output), create_pool=FailingPool)
    assert_plain_gradients(worker, [0])
    assert "a capture failed (CUDA out of memory)" in worker.fall_back_if_capture_failed()
    assert not worker.packing.uses_graphs
    assert worker.fall_back_if_capture_failed() is None


@pytest.mark.slow
def test_a_step_whose_capture_fails_finishes_eagerly(corpus, tmp_path):
    run_in_process(fail_a_later_capture, str(corpus), str(tmp_path), interpret=True)


def start_with_one_failed_capture(world, plan):
    from benchmarks.stand_in import emulate_gpu

    def create_pool(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    check = fast_path.check_fast_path

    def check_graphs_on_rank_1(*arguments):
        return check(*arguments) if world.rank == 1 and create_pool in arguments else None

    with (
        emulate_gpu(create_pool, run_checks=True),
        mock.patch.object(fast_path, "check_fast_path", check_graphs_on_rank_1),
    ):
        worker = Worker(with_cluster(plan, offload="host"), world)
    return type(worker.packing.path).__name__, worker.packing.warning


def test_if_one_worker_cannot_capture_all_launch_eagerly_and_say_so(corpus, tmp_path):
    plan = create_plan(corpus, tmp_path)
    for path, warning in ranks.on_ranks(2, start_with_one_failed_capture, plan):
        assert path == "PackedPath"
        assert "when stream is capturing). All workers launch their kernels eagerly" in warning
