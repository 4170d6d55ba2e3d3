"""`infocensor doctor`: a health check of each thing that a run needs, with a fix for any fault."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

import click

from infocensor.project.folder import Project
from infocensor.support.errors import InputError


def _device(project: Project | None) -> str:
    """Returns the names of the GPUs that would be used, or else the number of CPU cores."""
    import torch

    from infocensor.support.runtime import cpu_cores, gpu_fault, visible_gpus

    choice = project.params.compute.device if project else "auto"
    if choice != "cpu" and (fault := gpu_fault()):
        raise InputError(fault)
    names = [torch.cuda.get_device_name(index) for index in range(len(visible_gpus(choice)))]
    return ", ".join(names) or f"{cpu_cores()} CPU cores"


def _build(project: Project | None) -> str:
    """Checks that the torch build matches the NVIDIA driver, and describes both."""
    import torch

    platform = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    build = f"torch {torch.__version__}, for {platform}"
    if not (program := shutil.which("nvidia-smi")):
        return f"{build}; no NVIDIA driver"
    if project and project.params.compute.device == "cpu":
        return build
    command = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True)
    driver = (process.stdout + process.stderr).strip().partition("\n")[0]
    if process.returncode:
        raise InputError(f"The NVIDIA driver does not answer ({driver}). Reinstall it, or reboot.")
    if not torch.version.cuda:
        raise InputError(
            f"{build}, although NVIDIA driver {driver} is installed. Install a CUDA build of torch."
        )
    return f"{build}; driver {driver}"


def _steps(project: Project | None) -> str:
    """Trains and attacks a tiny model for one epoch, and says on which device.

    A device can be listed and still lack a kernel, a compiler or memory.
    """
    import numpy as np
    import torch

    from infocensor.attacks.attacker import AttackSchedule, Case, Grid
    from infocensor.attacks.grid import Mlps
    from infocensor.data.dataset import AttackRows, Dataset, Labels
    from infocensor.models.methods import METHODS
    from infocensor.models.networks import Mlp
    from infocensor.models.release import encode_all
    from infocensor.support.runtime import computing, default_device, tune_process
    from infocensor.training.trainer import Schedule, diverged, train

    rows, kind = torch.arange(96), METHODS["infocensor"]
    labels, roles = Labels(rows % 2, ("a", "b")), np.full(len(rows), "train")
    data = Dataset("vector", torch.randn(96, 8), 8, labels, {"s": labels}, roles, {"split": roles})
    tune_process()
    with computing(project.params.compute.device if project else None):
        try:
            method, history = train(kind, kind.Config(), Mlp(), Schedule(epochs=1), data, 0)
            case = encode_all(method.censor, data.inputs), labels, AttackRows(*rows.split(32))
            predictions = Mlps().attack(Case(*case, 0, Grid().settings(), AttackSchedule(epochs=1)))
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            cause = f"{type(error).__name__}: {first_line}"
            raise InputError(
                f"A step failed ({cause}). Fix that, or set the device to cpu."
            ) from None
        if diverged(history) or not all(logits.test.isfinite().all() for logits in predictions):
            raise InputError("A step gave values that are not finite. Set the device to cpu.")
        return f"a step of training and of the attack grid ran on {default_device().type}"


def _store(project: Project) -> str:
    """Checks that the job store can be written and read, and describes its size."""
    # A run retries while a store restarts, but this check should report a failure at once.
    os.environ["AWS_MAX_ATTEMPTS"] = "1"
    store, name = project.store, f"doctor-{uuid4().hex}"
    try:
        store.write(name, b"doctor")
        read = store.read(name)
        store.remove(name)
    except OSError as error:
        raise InputError(
            f"{store.url} cannot be written ({error.strerror}). Choose another compute.store."
        ) from None
    if read != b"doctor":
        raise InputError(f"{store.url} did not give back what was written. Choose another store.")
    size = sum(store.listing("blobs").values()) / 1e6
    return f"{store.url}: {len(store.listing('results')):,} results, {size:,.0f} MB"


def _pool(project: Project) -> str:
    """Describes the work pool, if one is configured."""
    if (pool := project.params.compute.pool) is None:
        return "none: jobs run on this machine"
    from infocensor.pipelines.remote import describe_pool

    return describe_pool(pool)


@click.command()
def doctor() -> None:
    """Check the device, and in a project its store, pool and MLflow. Exits with 1 on a fault."""
    try:
        project = Project.find(Path.cwd())
    except InputError:
        project = None
    checks: dict[str, Callable[[], str]] = {
        "device": lambda: _device(project),
        "torch": lambda: _build(project),
        "steps": lambda: _steps(project),
    }
    if project is not None:
        _ = project.params  # An invalid params.yaml is reported alone, before any check.
        checks |= {
            "store": lambda: _store(project),
            "pool": lambda: _pool(project),
            "tracking": lambda: project.mirror.describe(),
        }
    faults = 0
    for name, check in checks.items():
        try:
            click.echo(f"ok     {name:9}{check()}")
        except InputError as error:
            click.echo(f"FAULT  {name:9}{error}")
            faults += 1
    if project is None:
        click.echo("This folder is not in a project, so no store, pool or MLflow was checked.")
    raise SystemExit(1 if faults else 0)


COMMANDS = (doctor,)
