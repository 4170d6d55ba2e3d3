"""A method that stops after two epochs until a test lets it go on."""

import time
from pathlib import Path

from infocensor.models.methods.base import Method
from infocensor.support.spec import Spec

EPOCHS = 6


class WatchedConfig(Spec):
    # A file that says how to go on: "go" or "fail".
    signal: str


class Watched(Method[WatchedConfig]):
    Config = WatchedConfig

    def begin_epoch(self, progress):
        signal = Path(self.config.signal)
        while progress > 2.5 / EPOCHS and not signal.exists():
            time.sleep(0.05)
        if signal.exists() and signal.read_text() == "fail":
            raise ArithmeticError("as asked")

    def step(self, batch):
        task = self.task_loss(self.censor(batch.inputs), batch)
        self.descend(task)
        return {"task_loss": task, "acc@1": task}
