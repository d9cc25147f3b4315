"""Input processes give the text that the training process would read itself."""

import signal
from contextlib import closing

import numpy as np
import pytest
import ranks
import toy

from raymt.errors import RaymtError
from raymt.training import prefetch
from raymt.training.inputs import InputRequest
from raymt.training.prefetch import Prefetcher
from raymt.training.trainer import Trainer
from raymt.training.worker import Worker


def describe_inputs(inputs):
    texts = [*inputs.sources.values(), *inputs.targets.values(), *inputs.teacher_sources.values()]
    return (
        inputs.packs,
        inputs.scales,
        [text.get_index_matrix(text.rows).tolist() for text in texts],
    )


def test_any_order_of_steps_gives_the_same_text_and_errors_reach_the_worker(corpus, tmp_path):
    train = {"steps": 20, "augment": 0.5, "accumulate": 2, "alignment": 0.5}
    tree = toy.brief(corpus, tmp_path, train=train)
    reader = Worker(toy.plan_of(tree), ranks.alone()).reader
    with closing(Prefetcher(reader, 2)) as prefetcher:
        steps = [0, 1, 2, 2, 1, 11, 12, 18, 19, 19]
        for request in [*(InputRequest(n, 2, True) for n in steps), InputRequest(19, 1, False)]:
            actual, expected = (source.read_step(request) for source in (prefetcher, reader))
            assert describe_inputs(actual) == describe_inputs(expected)
            prefetcher._processes[0].send_signal(signal.SIGTERM)  # as `ray job stop` sends it
        with pytest.raises(ZeroDivisionError):
            prefetcher.read_step(InputRequest(3, 0, True))
        prefetcher._processes[1].kill()
        with pytest.raises(RaymtError, match="An input process ended while step 16"):
            prefetcher.read_step(InputRequest(15, 2, True))
    assert all(process.poll() is not None for process in prefetcher._processes)


def test_a_run_with_a_pivot_phase_gives_the_same_weights(corpus, tmp_path):
    """That phase's synthetic pairs do not exist while the earlier steps are read."""

    def train(name, process_count):
        changes = {"directions": toy.ENGLISH_CENTRED, "bridge": "pivot", "augment": 0.2}
        plan = toy.plan_of(toy.brief(corpus, tmp_path / name, train=changes))
        trainer = Trainer(plan, ranks.alone())
        if process_count:
            trainer.worker.prefetcher = Prefetcher(trainer.worker.reader, process_count)
        with closing(trainer.worker):
            trainer.run()
        assert toy.events(plan.folder, "made")
        return {name: module.flat.numpy() for name, module in trainer.worker.modules.items()}

    np.testing.assert_equal(train("ahead", 1), train("inline", 0))


@pytest.mark.parametrize(("cores", "workers", "expected"), [(1, 1, 1), (16, 1, 3), (24, 8, 2)])
def test_the_processes_share_the_machines_cores(monkeypatch, cores, workers, expected):
    monkeypatch.setattr(prefetch, "cores", lambda: cores)
    assert prefetch.count_input_processes(workers) == expected
