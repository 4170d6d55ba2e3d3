"""What `fit` reports: its stored form, its text and its plot."""

import copy
import textwrap
from collections.abc import Iterator
from typing import Any, Literal, Self

from matplotlib.figure import Figure

from infocensor.auditing.findings import Audit
from infocensor.auditing.first_screen import FirstScreen, FitOutcome, first_screen
from infocensor.auditing.render import audit_html, details_text, warnings_text
from infocensor.auditing.wording import column_list, neighbours_line
from infocensor.models.search import Trial
from infocensor.models.task import TASKS
from infocensor.serving.folder import REPORT_FILES, REPORT_VERSION
from infocensor.support.files import json_bytes
from infocensor.support.plots import COLOURS, MARKERS, draw_estimated_frontier, finish_axes, render
from infocensor.support.spec import Spec
from infocensor.support.text import percent, printable, text_table
from infocensor.training.trainer import Schedule

_SCORE_KEYS = {task.score_name: task.score_key for task in TASKS.values()}


class Compared(Spec):
    """The test results of one way to release the inputs. Attacks and probes are by their column."""

    score: float
    # The retrieval metrics, as in `Neighbours`.
    within_hundred: float | None = None
    found: float | None = None
    queries: float | None = None
    attacks: dict[str, float] = {}
    balanced_attacks: dict[str, float] = {}
    probes: dict[str, float] = {}

    @staticmethod
    def attacks_in(audit: Audit, *, raw: bool = False) -> dict[str, dict[str, Any]]:
        """Returns an audit's attacks on the release, or on the `raw` input, as these fields."""
        sections = audit.attributes.items()
        return {
            "attacks": {n: a.raw_input if raw else a.best_attack.accuracy for n, a in sections},
            "balanced_attacks": {
                n: a.raw_balanced if raw else a.balanced_accuracy for n, a in sections
            },
        }


def _scored(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the parts of a stored report that hold a score, under a key such as "accuracy"."""
    yield from (document["undefended"], document["chosen"], *document["compared"].values())
    yield from (*document["trials"], *document.get("limit", ()))


def _upgrade(document: dict[str, Any]) -> None:
    """Converts a report from before version 3, in place.

    A fit with a target then had another form, and every trial had an `accuracy`.
    """
    if "compared" in document:
        document["score"] = "neighbours"
        return
    attacks = document.pop("undefended_attacks", {})
    undefended = {
        field: {name: by[metric]["accuracy"] for name, by in attacks.items() if metric in by}
        for field, metric in (("attacks", "accuracy"), ("balanced_attacks", "balanced"))
    }
    audited = Compared.attacks_in(Audit.model_validate(document["audit"]))
    document["compared"] = {
        "undefended": undefended | {"accuracy": document["undefended_accuracy"]},
        document["method"]: audited | {"accuracy": document["accuracy"]},
    }
    chosen = (trial for trial in document["trials"] if trial["strength"] == document["strength"])
    document["chosen"] = dict(next(chosen))


def _was_estimated(audit: dict[str, Any]) -> bool:
    """Returns whether a search before version 4 went by certificates, which it did not record."""
    return all(
        section["certified"] is not None and not section.get("pooled")
        for section in audit["attributes"].values()
    )


class FitReport(Spec):
    """The report of a fit: its search on the validation rows, and its results on the test rows."""

    format_version: int = REPORT_VERSION
    # Whether a bound stands behind its results, or only attacks.
    mode: Literal["measured", "certified"] | None = None
    method: str
    strength: float
    schedule: Schedule
    rows: dict[str, int]
    # How each input column was read.
    columns: dict[str, str] = {}
    # The name of the task's score.
    score: str = "accuracy"
    # On the test rows: no defence first, then any baselines, and under its own name the method.
    compared: dict[str, Compared]
    task_majority: float = 0.0
    # The majority-class baseline of each probe.
    blind_probes: dict[str, float] = {}
    fairness: dict[str, dict[str, float]] = {}
    # On the validation rows.
    undefended: Trial
    trials: tuple[Trial, ...]
    chosen: Trial
    # The estimated privacy-utility frontier at each strength, and this model's gap to it.
    limit: tuple[Trial, ...] = ()
    outlook: str = ""
    goal_met: bool
    conclusion: str
    # The parts of the conclusion that say why the goal was missed, and how the model was chosen.
    failure: str | None = None
    choice: str = ""
    # Whether the goal was missed only since the audit could not tell.
    undecided: bool = False
    audit: Audit

    @property
    def undefended_test(self) -> Compared:
        """The test results of the undefended model, or with no target of the raw input."""
        return next(iter(self.compared.values()))

    @property
    def undefended_source(self) -> str:
        """What the first of `compared` is, in words."""
        return "the raw input" if self.score == "neighbours" else "an undefended model"

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        """Parses a stored report, of this or an earlier version."""
        document, keys = copy.deepcopy(stored), _SCORE_KEYS.values()
        if document["format_version"] < 3:
            _upgrade(document)
        for part in _scored(document):
            part["score"] = next(part.pop(key) for key in keys if key in part)
        if document["format_version"] < 4 and document.get("mode") != "measured":
            for trial in (document["chosen"], *document["trials"], *document.get("limit", ())):
                trial["is_estimate"] = _was_estimated(document["audit"])
        headline = {"summary", *keys, *(f"undefended_{key}" for key in keys)}
        return cls.model_validate({k: v for k, v in document.items() if k not in headline})

    def first_screen(self) -> FirstScreen:
        """Returns the audit's first screen, with the model's score and the outcome of the fit."""
        ours, undefended = self.compared[self.method], self.undefended_test
        if self.audit.neighbours:
            notes = [("Search", neighbours_line(self.audit.neighbours))]
        else:
            task = f"{self.score.capitalize()} is {ours.score:.1%}"
            notes = [("Task", f"{task}, and {undefended.score:.1%} for an undefended model.")]
        notes.append(("Model", self.choice or f"{self.method} at strength {self.strength:g}."))
        failure = None if self.goal_met else self.failure or self.conclusion
        return first_screen(self.audit, FitOutcome(failure, self.undecided, notes))

    def files(self) -> dict[str, bytes]:
        """Returns the report's JSON, the audit's page and the plot, by their file names."""
        document, key = self.model_dump(mode="json"), _SCORE_KEYS[self.score]
        for part in _scored(document):
            part[key] = part.pop("score")
        document = {"summary": self.audit.summary} | document
        document[key] = self.compared[self.method].score
        document[f"undefended_{key}"] = self.undefended_test.score
        page = audit_html(self.audit, self.first_screen(), self.conclusion)
        contents = json_bytes(document), page.encode(), self._plot()
        return dict(zip(REPORT_FILES, contents, strict=True))

    def held_out_lines(self, *, attacks: bool = True) -> Iterator[str]:
        """Yields sentences on the test rows: the score, undefended `attacks`, probes, fairness."""
        ours, undefended = self.compared[self.method], self.undefended_test
        majority = f", majority class {self.task_majority:.1%}" if self.task_majority else ""
        yield (
            f"{self.score.capitalize()} on {self.rows['test']:,} held-out rows: "
            f"{ours.score:.1%} (undefended {undefended.score:.1%}{majority})."
        )
        if attacks:
            for name, accuracy in undefended.attacks.items():
                balanced = undefended.balanced_attacks.get(name)
                also = "" if balanced is None else f", or {balanced:.1%} balanced"
                yield (
                    f"From {self.undefended_source}, {printable(name)} is inferred with "
                    f"{accuracy:.1%} accuracy{also}."
                )
        for name, accuracy in ours.probes.items():
            yield (
                f"A linear probe learns {printable(name)} from it with {accuracy:.1%} accuracy "
                f"(raw {undefended.probes[name]:.1%}, majority class "
                f"{self.blind_probes[name]:.1%})."
            )
        for name, metrics in self.fairness.items():
            gap = ""
            if "mean_gap" in metrics:
                gap = f" over deciles, means {metrics['mean_gap']:.4g} apart"
            yield (
                f"Fairness across {printable(name)}: I(ŷ;s) {metrics['mi_prediction']:.4f} nats, "
                f"average SPD {metrics['avg_spd']:.3f}{gap}."
            )

    def _columns_text(self) -> str:
        """Lists the input columns by the type that they were read as."""
        lines = ["The columns were read as below. --categorical and --numeric change that."]
        for kind in dict.fromkeys(self.columns.values()):
            names = [name for name, read_as in self.columns.items() if read_as == kind]
            lines.append(f"  {kind}: {printable(column_list(names))}")
        return "\n".join(lines) if self.columns else ""

    def _trials_table(self) -> str:
        """Returns the table of every candidate on the validation rows."""

        def cells(trial: Trial) -> list[str]:
            name = trial.method or self.method
            if trial.centroids:
                name += f", 1 of {trial.centroids}"
            note = "" if trial.status == "ok" else trial.status
            return [
                name,
                *(
                    f"{n:g}" if n is not None else "–"
                    for n in (trial.strength, trial.width, trial.noise)
                ),
                *map(percent, (trial.score, *trial.leak_by_kind())),
                "chosen" if trial == self.chosen else note,
            ]

        undefended = map(percent, (self.undefended.score, *self.undefended.leak_by_kind()))
        rows = [[next(iter(self.compared)), "–", "–", "–", *undefended, ""]]
        rows += map(cells, sorted(self.trials, key=lambda t: (t.method, t.strength, t.noise or 0)))
        header = ["Method", "Strength", "Dimension", "Noise", self.score.capitalize()]
        leaks = ["Attack", "Attack at most", "Certificate's estimate", "Certified at most"]
        return _table([*header, *leaks, ""], rows)

    def _comparison_table(self) -> str:
        """Returns the table of the model and its baselines on the test rows."""
        attributes = self.audit.attributes
        header = ["", self.score.capitalize(), "Within top 100", "Self-retrieval", "Queries"]
        header += [f"Attack on {name}" for name in attributes]
        results: dict[str, list[float | None]] = {
            label: [
                c.score,
                c.within_hundred,
                c.found,
                c.queries,
                *map(c.attacks.get, attributes),
                *c.probes.values(),
            ]
            for label, c in self.compared.items()
        }
        baselines = [*(a.majority for a in attributes.values()), *self.blind_probes.values()]
        results["majority class"] = [self.task_majority or None, None, None, None, *baselines]
        rows = [[label, *map(percent, values)] for label, values in results.items()]
        return _table([*header, *(f"Probe for {n}" for n in self.blind_probes)], rows)

    def text(self, *, verbose: bool = False) -> str:
        """Returns the report for the terminal: its first screen, and if `verbose` all results."""
        parts = [self.first_screen().text(), self._columns_text(), warnings_text(self.audit)]
        return "\n\n".join(filter(None, parts + (self._details() if verbose else [])))

    def _details(self) -> list[str]:
        return [
            f"On {self.rows['validation']:,} validation rows, in percent:",
            self._trials_table(),
            self.outlook,
            details_text(self.audit),
            f"On {self.rows['test']:,} held-out rows, in percent. Ours faced every attacker, and "
            "the others only a few:",
            self._comparison_table(),
            "\n".join(self.held_out_lines()),
            printable(self.conclusion),
        ]

    def _plot(self) -> bytes:
        """Plots each candidate's leak against its score, with the baselines and the frontier."""
        figure = Figure(figsize=(7.5, 4.8), layout="constrained")
        screen = self.first_screen()
        sentence = textwrap.fill(printable(f"{screen.outcome}: {screen.reason}"), 115, max_lines=8)
        figure.suptitle(sentence, x=0.01, ha="left", size=8.5, parse_math=False)
        bounded = "with a certificate" if self.mode == "certified" else "measured, not certified"
        axes = figure.add_subplot(title=f"On the validation rows, by strength ({bounded})")
        tried = [trial for trial in self.trials if trial.status != "diverged"]
        undefended_name = next(iter(self.compared))
        series = {undefended_name: [self.undefended]}
        series |= {str(t.method): [u for u in tried if u.method == t.method] for t in tried}
        for place, (label, trials) in enumerate([*series.items(), ("chosen", [self.chosen])]):
            points = [(100 * (trial.score or 0), 100 * (trial.leak or 0)) for trial in trials]
            marker, size = ("*", 16) if label == "chosen" else (MARKERS[place], 7)
            if label != "chosen":
                label += " (estimate)" if trials[0].is_estimate else " (attack)"
            axes.plot(
                *zip(*points, strict=True), marker, color=COLOURS[place], ms=size, label=label
            )
        for trial in tried:
            label = f"{trial.strength:g}"
            if trial.status == "collapsed":
                label += " collapsed"
            point = 100 * (trial.score or 0), 100 * (trial.leak or 0)
            axes.annotate(label, point, (6, 6), textcoords="offset points", size=8)
        for place, (label, tested) in enumerate(list(self.compared.items())[1:]):
            leak = 100 * sum(tested.attacks.values()) / len(tested.attacks)
            marker = MARKERS[-1 - place]
            axes.plot(
                100 * tested.score,
                leak,
                marker,
                color="#666666",
                mfc="none",
                label=f"{label} (attack on test rows)",
            )
        majorities = [section.majority for section in self.audit.attributes.values()]
        baseline = 100 * sum(majorities) / len(majorities)
        axes.axhline(baseline, color="#666666", ls=":", label="majority class")
        axes.margins(0.12)
        frontier = [trial for trial in self.limit if trial.score is not None]
        draw_estimated_frontier(
            axes, [t.score or 0 for t in frontier], [t.leak or 0 for t in frontier]
        )
        better = f"{self.score.capitalize()} (%), higher is better", "Leak (%), lower is better"
        finish_axes(axes, *better)
        figure.legend(loc="outside right center", frameon=False)
        return render(figure)


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Formats a table, without the columns that are empty in every row."""
    kept = [at for at in range(len(header)) if any(row[at] != "–" for row in rows)]
    return text_table([header[at] for at in kept], [[row[at] for at in kept] for row in rows])
