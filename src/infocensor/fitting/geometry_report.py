"""What `fit` reports with no target: its stored form, its text and its plot."""

from typing import Literal

from matplotlib.figure import Figure

from infocensor.auditing.findings import Audit
from infocensor.auditing.render import audit_text
from infocensor.fitting.report import columns_text
from infocensor.fitting.search import Trial
from infocensor.serving.folder import REPORT_VERSION
from infocensor.support.plots import COLOURS, MARKERS, finish_axes, render
from infocensor.support.spec import Spec
from infocensor.support.text import percent, printable, text_table
from infocensor.training.trainer import Schedule


class Compared(Spec):
    """One way to release the embedding, on the test rows."""

    neighbours: float
    within_hundred: float
    attacks: dict[str, float]
    probes: dict[str, float]


class GeometryReport(Spec):
    format_version: int = REPORT_VERSION
    mode: Literal["measured", "certified"]
    method: str
    strength: float
    schedule: Schedule
    rows: dict[str, int]
    columns: dict[str, str]
    # The raw embedding, LEACE, plain noise, and under its own name the method.
    compared: dict[str, Compared]
    blind_probes: dict[str, float]
    # On the validation rows. A trial's `accuracy` is the share of neighbours that it keeps.
    undefended: Trial
    trials: tuple[Trial, ...]
    chosen: Trial
    goal_met: bool
    conclusion: str
    audit: Audit

    def held_out_lines(self) -> list[str]:
        own = self.compared[self.method].probes
        return [
            f"A linear probe learns {printable(name)} from it with {accuracy:.1%} accuracy "
            f"(raw {self.compared['raw'].probes[name]:.1%}, blind {self.blind_probes[name]:.1%})."
            for name, accuracy in own.items()
        ]

    def _trials_table(self) -> str:
        rows = [
            [
                str(trial.method) + (f", 1 of {trial.centroids}" if trial.centroids else ""),
                f"{trial.strength:g}",
                str(trial.width),
                f"{trial.noise:g}" if trial.noise else "–",
                *map(percent, (trial.accuracy, trial.leak)),
                "chosen" if trial == self.chosen else "" if trial.status == "ok" else trial.status,
            ]
            for trial in sorted(self.trials, key=lambda t: (t.method, t.strength, t.noise or 0))
        ]
        raw = [
            "raw",
            "–",
            "–",
            "–",
            *map(percent, (self.undefended.accuracy, self.undefended.leak)),
            "",
        ]
        return text_table(
            ["Method", "Strength", "Width", "Noise", "Neighbours", "Leak", ""], [raw, *rows]
        )

    def _comparison_table(self) -> str:
        attributes = self.audit.attributes
        header = [
            *(f"Attack on {n}" for n in attributes),
            *(f"Probe for {n}" for n in self.blind_probes),
        ]
        rows = [
            [
                label,
                *map(
                    percent,
                    (
                        own.neighbours,
                        own.within_hundred,
                        *own.attacks.values(),
                        *own.probes.values(),
                    ),
                ),
            ]
            for label, own in self.compared.items()
        ]
        blind = (*(found.majority for found in attributes.values()), *self.blind_probes.values())
        return text_table(
            ["", "Neighbours", "In 100", *header],
            [*rows, ["blind guess", "–", "–", *map(percent, blind)]],
        )

    def text(self) -> str:
        parts = [
            f"On {self.rows['validation']:,} validation rows, in percent:",
            self._trials_table(),
            audit_text(self.audit),
            f"On {self.rows['test']:,} held-out rows, in percent. Ours faced every attacker, and "
            "the others only two:",
            self._comparison_table(),
            printable(self.conclusion),
        ]
        return "\n\n".join([*columns_text(self.columns), *parts])

    def plot(self) -> bytes:
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        bounded = "with a certificate" if self.mode == "certified" else "measured, not certified"
        axes = figure.add_subplot(title=f"Neighbours against leak ({bounded})")
        tried = [t for t in self.trials if t.status == "ok"]
        points = [(100 * (t.accuracy or 0), 100 * (t.leak or 0)) for t in tried]
        axes.plot(*zip(*points, strict=True), "o", color=COLOURS[7], label="tried (validation)")
        for place, (label, own) in enumerate(self.compared.items()):
            leak = 100 * sum(own.attacks.values()) / len(own.attacks)
            marker, size = ("*", 16) if label == self.method else (MARKERS[place + 1], 8)
            axes.plot(
                100 * own.neighbours, leak, marker, color=COLOURS[place], ms=size, label=label
            )
        blind = [found.majority for found in self.audit.attributes.values()]
        axes.axhline(100 * sum(blind) / len(blind), color="#666666", ls=":", label="blind guess")
        axes.set_xlim(-3, 103)
        finish_axes(
            axes, "Ten nearest neighbours kept (%), higher is better", "Attack (%), lower is better"
        )
        figure.legend(loc="outside right center", frameon=False)
        return render(figure)
