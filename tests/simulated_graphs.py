"""CUDA graphs for the simulated device.

As on a GPU, a capture records kernels and leaves all state as it was. A replay runs those kernels
on the very same tensors, with the Python values that they had then, and none of the step's Python.
"""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_of(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class SimulatedStream:
    def __init__(self, *_):
        pass

    def wait_stream(self, other):
        pass


class SimulatedGraph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.kernels, self.before = [], {}

    def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
        options = options or {}
        given = {t.untyped_storage().data_ptr(): t for t in tensors_of((arguments, options))}
        for address, tensor in given.items():
            if address not in self.before:
                self.before[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = kernel(*arguments, **options)
        # A view only describes memory, and launches nothing.
        if not kernel.is_view and torch.Tag.inplace_view not in kernel.tags:
            # Aliases keep their shapes, whatever is done to these tensors later.
            call = tree_map_only(Tensor, Tensor.detach, (arguments, options, tensors_of(result)))
            self.kernels.append((kernel, *call, set(given)))
        return result

    def replay(self):
        SimulatedGraph.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            for kernel, arguments, options, recorded, given in self.kernels:
                fresh = tensors_of(kernel(*arguments, **options))
                for old, new in zip(recorded, fresh, strict=True):
                    if old.untyped_storage().data_ptr() not in given:
                        old.copy_(new)


@contextmanager
def capturing(device, graph, **_):
    random_state, device.capturing = torch.get_rng_state(), True
    try:
        with graph:
            yield
    finally:
        device.capturing = False
    for storage, saved in graph.before.values():
        storage.copy_(saved)
    torch.set_rng_state(random_state)
