"""Whether this machine's GPUs can run the installed build of torch, and if not, why."""

import warnings

import torch

# The least driver for each major version of CUDA.
DRIVERS = {"12": 525, "13": 580}


def gpu_fault() -> str | None:
    """For GPUs that the driver lists. Torch counts them even when it cannot use them."""
    if not torch.cuda.device_count():
        return None
    build = torch.version.cuda or "?"
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            driver = DRIVERS.get(build.partition(".")[0], "a newer one")
            return (
                f"torch's CUDA {build} build cannot start on this machine's GPU. It needs driver "
                f"{driver} or newer: update the driver, or install a CUDA 12 build of torch."
            )
        built = [arch[3:].rstrip("af") for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"]
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            if 10 * major + minor < min(map(int, built), default=0):
                return (
                    f"The {torch.cuda.get_device_name(index)} is too old for torch's CUDA {build} "
                    "build. Install a CUDA 12.6 build, or hide it with CUDA_VISIBLE_DEVICES."
                )
    return None
