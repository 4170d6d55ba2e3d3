"""Replaying a training step as a CUDA graph.

A step of a small network is a hundred or more tiny kernels, and launching them from Python takes
far longer than running them. A graph records the kernels once and launches them all in one call.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from infocensor.support.settings import means_off

T = TypeVar("T")

GRAPHS_VARIABLE = "INFOCENSOR_CUDA_GRAPHS"


def is_capturable(component: object) -> bool:
    """Returns whether this method's or network's own class declares `capturable = True`.

    The setting is not inherited, since a subclass may add code that a replay would skip.
    """
    return bool(vars(type(component)).get("capturable"))


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class StepGraph(Generic[T]):
    """Runs one step function many times: as a CUDA graph on a GPU, and as it is elsewhere.

    A replay repeats the recorded kernels and none of the step's Python. So the step must not read
    a value back from the device or draw random numbers on the CPU, and its inputs must keep their
    shapes. When a Python value that it uses changes, such as the learning rate, make a new graph.
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = enabled and not means_off(os.environ.get(GRAPHS_VARIABLE) or "on")
        self._warmed_up = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, step: Callable[..., T], *inputs: Tensor) -> T:
        """Returns `step(*inputs)`. The next call may overwrite the tensors in that result."""
        if not (self._enabled and inputs[0].is_cuda):
            return step(*inputs)
        if not self._warmed_up:
            return self._warm_up(step, inputs)
        if self._graph is None:
            self._graph = self._capture(step, inputs)
        for recorded, current in zip(self._inputs, inputs, strict=True):
            recorded.copy_(current)
        self._graph.replay()
        return self._output

    def _warm_up(self, step: Callable[..., T], inputs: tuple[Tensor, ...]) -> T:
        """Takes a real step on the capture's stream, which creates Adam's and cuBLAS's state."""
        stream, caller = _capture_stream(inputs[0].device), torch.cuda.current_stream()
        stream.wait_stream(caller)
        with torch.cuda.stream(stream):
            output = step(*inputs)
        caller.wait_stream(stream)
        self._warmed_up = True
        return output

    def _capture(self, step: Callable[..., T], inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        """Records the step's kernels without running them."""
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(inputs[0].device)
        self._inputs = [value.clone(memory_format=torch.contiguous_format) for value in inputs]
        # The caller's other threads, such as a DataLoader's, may go on using the GPU meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._output = step(*self._inputs)
        return graph
