"""Timing a command of one version of the package."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Code:
    """One version of the package, with today's libraries, and a folder to work in."""

    source: Path
    folder: Path

    def run(self, *arguments: object) -> float:
        self.folder.mkdir(exist_ok=True)
        command = [sys.executable, "-P", *map(str, arguments)]
        path = os.pathsep.join(filter(None, [str(self.source), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, "INFOCENSOR_PYTHON": sys.executable}
        # As an installed package has its bytecode.
        settings |= {"PYTHONDONTWRITEBYTECODE": "", "INFOCENSOR_CACHE": "off"}
        start = time.perf_counter()
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | settings, capture_output=True, text=True
        )
        # A fit that misses its goal has done all its work.
        if done.returncode not in (0, int("fit" in arguments)):
            raise SystemExit(f"{' '.join(command)} failed in {self.folder}:\n{done.stderr}")
        return time.perf_counter() - start
