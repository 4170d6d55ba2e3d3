"""A CUDA device for a machine with none. It finds misplaced tensors, and says nothing of kernels.

The values stay on the CPU. A mark on a tensor's storage says that it counts as on the device.
"""

import re
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from simulated_graphs import SimulatedGraph, SimulatedStream, capturing
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
DRIVER = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "init": None,
    "get_device_name": "Simulated",
    "get_arch_list": ["sm_90"],
    "get_device_capability": (9, 0),
    "is_current_stream_capturing": False,
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "set_rng_state": None,
    "get_device_properties": SimpleNamespace(total_memory=80 * 2**30),
    "current_stream": SimulatedStream(),
    "stream": nullcontext(),
}
# These take tensors of both devices.
CROSSING = {"copy_", "expand_as", "view_as", "split", "tensor_split", "__set__"}
CROSSING |= {"_has_compatible_shallow_copy_type", "grad", "backward", "_pack_padded_sequence"}
# These wait for values on the device, which a capture does not compute.
HOST_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "cpu", "nonzero"}
HOST_READS |= {"unique", "bincount", "masked_select", "linalg_eigh"}


def on_gpu(tensor):
    return type(tensor) in (Tensor, torch.nn.Parameter) and hasattr(tensor.untyped_storage(), "gpu")


def tensors_in(values, found):
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            tensors_in(value, found)
    return found


def marked(result):
    for tensor in tensors_in([result], []):
        tensor.untyped_storage().gpu = True
    return result


def mixed(name):
    return RuntimeError(f"{name}: expected all tensors to be on the same device")


class SimulatedGpu(TorchFunctionMode):
    operations, capturing = 0, False

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if name == "__get__":
            return self.attribute(function, *arguments)
        if self.capturing and self.needs_the_host(name, arguments, options):
            raise RuntimeError(f"{name}: not permitted while capturing a CUDA graph")
        if name in ("to", "cpu", "cuda", "type_as") or options.get("device") is not None:
            return self.moved(function, name, arguments, options)
        given = tensors_in([*arguments, *options.values()], [])
        host = [tensor for tensor in given if not on_gpu(tensor)]
        if len(host) == len(given):
            return function(*arguments, **options)
        self.operations += 1
        if name in ("numpy", "__array__") and not options.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if options.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a 'cuda' device type for generator")
        if host:
            self.check(name, arguments, host)
        result = function(*arguments, **options)
        if name == "grad":
            marked([g for g, x in zip(result, arguments[1], strict=True) if on_gpu(x)])
        elif name not in CROSSING or on_gpu(arguments[0]):
            marked(result)
        return result

    def needs_the_host(self, name, arguments, options):
        given = tensors_in([*arguments, *options.values()], [])
        if name in ("__getitem__", "__setitem__") and on_gpu(given[0]):
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            return any(
                isinstance(index, list)
                or (isinstance(index, Tensor) and (index.dtype == torch.bool or not on_gpu(index)))
                for index in indices
            )
        if any(map(on_gpu, given)):
            return name in HOST_READS or (name == "copy_" and not all(map(on_gpu, given)))
        if name.startswith("rand") or name in ("uniform_", "normal_", "bernoulli_"):
            return torch.device(options.get("device") or "cpu").type == "cpu"
        return name in ("cuda", "to", "tensor", "as_tensor")

    def check(self, name, arguments, host):
        if name in ("__getitem__", "__setitem__"):
            # Row numbers may stay on the host. A slice is assigned by a copy, which may cross.
            indices = [index for index in tensors_in(arguments[1:2], []) if index.ndim]
            values = [value for value in tensors_in(arguments[2:], []) if value.ndim]
            here = on_gpu(arguments[0])
            if (not here and any(map(on_gpu, indices))) or (
                indices and any(on_gpu(value) != here for value in values)
            ):
                raise mixed(name)
        elif name not in CROSSING:
            # A number on the host passes in arithmetic, unless it is what is written to.
            written = re.fullmatch(r"\w*[a-z]_|__i\w+", name)
            if name in ("cat", "stack") or any(
                t.ndim or (written and t is arguments[0]) for t in host
            ):
                raise mixed(name)

    def attribute(self, function, tensor):
        result, name = function(tensor), function.__self__.__name__
        if not on_gpu(tensor):
            return result
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}.get(
            name, None if result is None else marked(result)
        )

    def moved(self, function, name, arguments, options):
        if name == "_parse_to":
            return function(*arguments, **options)
        first, *rest = arguments or [None]
        place = options.get("device")
        if name in ("to", "type_as"):
            for at, value in enumerate(rest):
                if isinstance(value, Tensor):
                    place = CUDA if on_gpu(value) else CPU
                elif isinstance(value, str | torch.device):
                    place, rest[at] = value, CPU if torch.device(value).type == "cuda" else value
            place = place or (CUDA if on_gpu(first) else CPU)
        wanted = torch.device(place if place is not None else name).type == "cuda"
        if wanted and options.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a 'cuda' device type for generator")
        if wanted and "device" in options:
            options["device"] = CPU
        result = first if name == "cuda" else function(*[first, *rest][: len(arguments)], **options)
        if not isinstance(result, Tensor):
            return result
        # A tensor that changes its device is a copy.
        if on_gpu(result) != wanted:
            result = result.clone()
        return marked(result) if wanted else result


@contextmanager
def simulated_gpu():
    with ExitStack() as stack:
        for name, value in DRIVER.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, v=value, **__: v))
        # A build with cuDNN would hand it an LSTM's weights.
        stack.enter_context(mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda _: 0))
        # oneDNN's LSTM hands its backward pass a workspace that a replay cannot copy.
        stack.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
        device = SimulatedGpu()
        graphs = {"CUDAGraph": SimulatedGraph, "Stream": SimulatedStream}
        stack.enter_context(
            mock.patch.multiple(torch.cuda, graph=partial(capturing, device), **graphs)
        )
        yield stack.enter_context(device)
