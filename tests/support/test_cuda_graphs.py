"""On the simulated device: every step that we capture is safe to capture."""

import pytest
import torch
from graph_cases import (
    CAPTURABLE,
    TRAININGS,
    assert_graphs_change_nothing,
    attacked,
    classified,
    trained,
)
from simulated_gpu import simulated_gpu
from simulated_graphs import SimulatedGraph

from infocensor.models.methods import METHODS
from infocensor.models.methods.standard import Standard
from infocensor.support.cuda_graphs import StepGraph


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(SimulatedGraph, "replays", 0)
    with simulated_gpu():
        yield


def three_steps(step):
    graph, ones = StepGraph(), torch.ones(2, device="cuda")
    return [graph.run(step, ones * number).cpu() for number in (1, 2, 3)]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * float(x.sum()),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x * int(torch.randint(9, ())),
        lambda x: x + torch.ones(2).cuda(),
        lambda x: x[[1, 0]],
    ],
)
def test_a_capture_refuses_a_read_by_the_host_an_upload_and_a_draw_on_the_cpu(step):
    with pytest.raises(RuntimeError, match="while capturing"):
        three_steps(step)


def test_a_replay_misses_a_changed_python_value_and_a_replaced_tensor():
    def counting():
        counts = iter(range(3))
        return three_steps(lambda x: x + next(counts))

    def summing():
        totals = [torch.zeros(2, device="cuda")]
        return three_steps(lambda x: totals.append(totals.pop() + x) or totals[0])

    for unsafe in (counting, summing):
        with pytest.raises(AssertionError):
            assert_graphs_change_nothing(unsafe)


@pytest.mark.parametrize(("method", "keys", "network"), TRAININGS)
def test_a_replayed_training_step_equals_the_eager_one(method, keys, network):
    assert_graphs_change_nothing(lambda: trained(method, keys, network))
    assert SimulatedGraph.replays


@pytest.mark.parametrize("attack", [attacked, classified])
def test_a_replayed_attack_step_equals_the_eager_one(attack, monkeypatch):
    monkeypatch.setattr("infocensor.models.networks.embeddings.MAX_ROUNDS", 1)
    assert_graphs_change_nothing(attack)
    assert SimulatedGraph.replays


def test_a_subclass_is_not_captured_unless_it_says_so():
    class Branching(Standard):
        def step(self, batch):
            return super().step(batch) if batch.inputs.sum() > -1e9 else {}

    trained(Branching, {}, "mlp")
    assert not SimulatedGraph.replays


def test_every_method_with_a_target_is_marked_capturable():
    assert [name for name, kind in METHODS.items() if "classes" in kind.serves] == CAPTURABLE
