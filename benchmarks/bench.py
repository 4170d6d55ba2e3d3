"""`make bench`: our code against the baseline and against a release, interleaved, on the CPU."""

import platform
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import get_context
from os import getpid
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from benchmarks import workloads as work
from benchmarks.release import against_the_release
from infocensor.support.files import json_bytes, write_json
from infocensor.support.runtime import become_worker, cpu_cores, matmul_dtype
from infocensor.support.text import progress_bar

ROUNDS, THREADS, PAPER_EPOCHS = 3, 1, 100


def _warm_up() -> int:
    """Loads the code that torch imports lazily, so that it counts as idle memory."""
    parameter = torch.nn.Parameter(torch.ones(1))
    parameter.sum().backward()
    torch.optim.Adam([parameter]).step()
    return getpid()


class Side:
    """A process of its own, so that its peak memory is its own."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, get_context("spawn"), become_worker, (THREADS,))
        self.process = psutil.Process(self.pool.submit(_warm_up).result())
        self.idle = self.peak = self.process.memory_info().rss

    def seconds(self, workload: Callable[..., object], *arguments: int) -> float:
        future = self.pool.submit(work.timed, workload, *arguments)
        while wait([future], timeout=0.05).not_done:
            self.peak = max(self.peak, self.process.memory_info().rss)
        return future.result()

    def memory(self) -> dict[str, float]:
        return {"peak_mb": self.peak / 2**20, "above_idle_mb": (self.peak - self.idle) / 2**20}


def _scaling(copies: int) -> dict[str, float]:
    side = Side()
    side.seconds(work.victim)
    side.seconds(work.health, copies)
    seconds = {
        "train_epoch_seconds": side.seconds(work.our_training, 1, copies),
        "grid_epoch_seconds": side.seconds(work.our_grid, 1, copies),
    }
    side.pool.shutdown()
    return seconds | side.memory()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())


def main() -> None:
    ours, plain = Side(), Side()
    ours.seconds(work.victim)
    plain.seconds(work.health)
    turns: list[tuple[Side, Callable[..., object]]] = [
        (ours, work.matmul),
        (ours, work.float32_grid),
        (ours, work.our_matmul),
        (ours, work.our_grid),
        (plain, work.plain_grid),
        (ours, work.our_result),
        (plain, work.plain_decensoring),
    ]
    # The shortest turns vary most.
    for _ in range(3):
        turns += [(ours, work.our_training), (plain, work.plain_training)]
    samples = defaultdict(list)
    with progress_bar("bench", ROUNDS * len(turns), "turn") as bar:
        for side, workload in turns * ROUNDS:
            samples[workload.__name__].append(side.seconds(workload))
            bar.update()
    seconds = {name: median(values) for name, values in samples.items()}
    matmul_flops = 2 * work.MATMUL_SIDE**3 * work.MATMUL_REPEATS
    share = work.useful_grid_flops() / matmul_flops
    protocol = PAPER_EPOCHS * (
        seconds["plain_grid"] / work.GRID_EPOCHS + seconds["plain_decensoring"]
    )
    small, large = _scaling(1), _scaling(10)
    report: dict[str, Any] = {
        "format_version": 1,
        "grid_speedup": seconds["plain_grid"] / seconds["our_grid"],
        # Both in float32: a grid in bfloat16 would outrun the product that it is held to.
        "grid_share_of_matmul": share * seconds["matmul"] / seconds["float32_grid"],
        "grid_share_of_own_matmul": share * seconds["our_matmul"] / seconds["our_grid"],
        "grid_float32_speedup": seconds["plain_grid"] / seconds["float32_grid"],
        "product_type": str(matmul_dtype(torch.device("cpu"))),
        "grid_time_to_result_speedup": protocol / seconds["our_result"],
        "train_step_speedup": seconds["plain_training"] / seconds["our_training"],
        "baseline_protocol_seconds_extrapolated": protocol,
        "matmul_gflops": matmul_flops / seconds["matmul"] / 1e9,
        "median_seconds": seconds,
        "seconds": samples,
        "memory": {"ours": ours.memory(), "baseline": plain.memory()},
        "scaling": {"1x": small, "10x": large, "growth": {k: large[k] / small[k] for k in small}},
        "rows": len(work.health()),
        "threads": THREADS,
        "machine": {"processor": _processor(), "cores": cpu_cores(), "torch": torch.__version__},
    }
    ours.pool.shutdown()
    plain.pool.shutdown()
    # The rest takes long, and a fault there must not lose these figures.
    write_json(Path("reports/bench.json"), report)
    with TemporaryDirectory() as scratch:
        report |= against_the_release(Path(scratch))
    write_json(Path("reports/bench.json"), report)
    print(json_bytes(report).decode())


if __name__ == "__main__":
    main()
