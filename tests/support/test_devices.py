"""What can be checked of GPU code without a GPU.

Tensors on torch's `meta` device have no values, so reading one back raises. `OneDevice` raises if
an operation mixes them with CPU tensors, which includes indexing by row numbers left on the host.
"""

from types import SimpleNamespace

import pytest
import torch
from generated import planted, planted_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infocensor import InputError
from infocensor.attacks.attacker import Grid
from infocensor.attacks.grid import Objective, stack_epoch
from infocensor.attacks.stack import Stack
from infocensor.models.layers import Adam
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Batch, Method
from infocensor.models.networks import Cnn, Lstm, Mlp, Residual
from infocensor.models.release import GaussianRelease
from infocensor.support import resources, runtime
from infocensor.support.resources import ALL_RESOURCES, Worker, plan_workers
from infocensor.training.trainer import Schedule, build_method, train_epoch

META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.transfers = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [
            t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor) and t.ndim
        ]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{function} mixes devices"
        result = function(*arguments, **(options or {}))
        if tensors and isinstance(result, torch.Tensor) and result.ndim:
            self.transfers += result.device != tensors[0].device
        return result


@pytest.fixture(autouse=True)
def unfused_adam(monkeypatch):
    """The fused kernel needs values. This one touches the same tensors."""

    def update(weights, *others, **_):
        for tensors in filter(None, others):
            torch._foreach_add_(weights, tensors)

    monkeypatch.setattr(torch, "_fused_adam_", update)


def transfers(epoch, batches):
    with OneDevice() as mode:
        epoch(torch.arange(8 * batches).view(batches, 8))
    return mode.transfers


def test_the_check_itself_catches_both_faults():
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.zeros(3, device=META)[torch.tensor([0, 1])]
    with pytest.raises(RuntimeError):
        float(torch.zeros((), device=META))


@pytest.mark.usefixtures("quick_readers_everywhere")
@pytest.mark.parametrize("name", METHODS)
def test_a_training_epoch_crosses_to_the_device_once(name):
    kind, host = METHODS[name], planted_for(METHODS[name], 64)
    data = host.to(META)
    if host.keeps == "classes":
        method = build_method(kind, kind.Config(), Mlp(), Schedule(), data, seed=0)
    else:
        # These prepare from the rows' values, which the stand-in device does not hold.
        method = build_method(kind, kind.Config(), Residual(), Schedule(), host, seed=0).to(META)
        vars(method).update({n: t.to(META) for n, t in vars(method).items() if torch.is_tensor(t)})
        method.attach_optimisers(Adam)
        # `geometry` reads a covariance back once in fifty steps.
        method.steps = 1
    if kind.has_steps(method.task):
        assert transfers(lambda batches: train_epoch(method, data, batches), 3) == 1
    else:
        assert kind.step is Method.step


@pytest.mark.parametrize(("kind", "network"), [("image", Cnn()), ("tokens", Lstm(recurrent=8))])
@pytest.mark.parametrize("name", ["tiprdc", "vae"])
def test_image_and_text_steps_stay_on_the_device(name, kind, network):
    data = planted(64, kind).to(META)
    method = build_method(name, METHODS[name].Config(), network, Schedule(), data, seed=0)
    batch = Batch(
        data.inputs[:, :4] if kind == "tokens" else data.inputs,
        data.target.codes,
        (data.sensitive["s"].codes,),
    )
    assert transfers(lambda _: method.step(batch), 1) == 0


def test_an_attack_epoch_crosses_to_the_device_once():
    data = planted(64).to(META)
    releases = GaussianRelease(data.inputs, data.inputs)
    stack = Stack([8, 16, 2], Grid().settings(), META, average_steps=8)

    def epoch(batches):
        stack_epoch(
            stack,
            lambda rows, _: releases.draw(rows)[None],
            Objective(data.target.codes, 2),
            batches,
        )

    transfers(epoch, 1)  # The first step also sends the dropout masks.
    assert transfers(epoch, 4) == 1


def machine(monkeypatch, cores, gpus, gibibytes=80):
    memory = SimpleNamespace(total_memory=gibibytes * 2**30)
    monkeypatch.setattr(resources, "cpu_cores", lambda: cores)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: memory)
    monkeypatch.setattr(runtime, "gpu_fault", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpus))


def test_workers_share_the_visible_gpus_and_the_rest_use_the_cores(monkeypatch):
    machine(monkeypatch, 6, ["3", "5"])
    first = [Worker(gpu, ("small-gpu", "gpu")) for gpu in "35"]
    assert (
        plan_workers("auto", None, 1)
        == [*first, Worker("3", ("small-gpu",))] + [Worker("", ("cpu",))] * 3
    )
    assert plan_workers("auto", 2, 1) == [Worker("3"), Worker("5")]
    assert plan_workers("cpu", None, 2) == [Worker()] * 3
    machine(monkeypatch, 6, [])
    with pytest.raises(InputError, match="sees no GPU"):
        plan_workers("cuda", None, 1)


@pytest.mark.parametrize(("gibibytes", "sharing"), [(80, 4), (8, 2), (2, 1)])
def test_a_small_gpu_gets_fewer_workers(monkeypatch, gibibytes, sharing):
    machine(monkeypatch, 16, ["0"], gibibytes)
    assert [worker.gpu for worker in plan_workers("auto", None, 1)].count("0") == sharing


@pytest.mark.parametrize("gpus", [0, 1, 2, 8])
@pytest.mark.parametrize("count", [None, 1, 2, 3, 9, 40])
def test_every_job_has_a_worker_and_a_gpu_runs_one_large_job_at_a_time(monkeypatch, gpus, count):
    machine(monkeypatch, 4, list(map(str, range(gpus))))
    workers = plan_workers("auto", count, 1)
    assert len(workers) == (count or max(4, gpus))
    assert {resource for worker in workers for resource in worker.resources} == set(ALL_RESOURCES)
    large = [worker.gpu for worker in workers if worker.gpu and "gpu" in worker.resources]
    assert len(large) == len(set(large)) == min(gpus, len(workers))


@pytest.mark.parametrize(("starts", "said"), [(False, "driver 580"), (True, "V100 is too old")])
def test_an_unusable_gpu_is_an_error_or_a_warning_and_every_core(starts, said, monkeypatch, capsys):
    seen = {"device_count": 1, "is_available": starts, "get_arch_list": ["sm_75", "sm_90a"]}
    for name, value in (
        seen | {"get_device_capability": (7, 0), "get_device_name": "V100"}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(resources, "cpu_cores", lambda: 3)
    with pytest.raises(InputError, match=said):
        plan_workers("cuda", None, 1)
    assert plan_workers("auto", None, 1) == [Worker()] * 3
    assert said in capsys.readouterr().err
    assert runtime.default_device().type == "cpu"
