"""What `fit` reports: its stored form, its text and its plot."""

from matplotlib.figure import Figure

from infocensor.attacks.scoring import Attack
from infocensor.auditing.findings import Audit
from infocensor.auditing.render import audit_text
from infocensor.auditing.wording import column_list
from infocensor.fitting.search import Trial
from infocensor.leakage.certificate import METRIC_NAMES, Metric
from infocensor.serving.folder import REPORT_VERSION
from infocensor.support.plots import COLOURS, draw_limit, finish_axes, render
from infocensor.support.spec import Spec
from infocensor.support.text import percent, printable, text_table
from infocensor.training.trainer import Schedule


class FitReport(Spec):
    format_version: int = REPORT_VERSION
    method: str
    strength: float
    schedule: Schedule
    rows: dict[str, int]
    # How each input column was read.
    columns: dict[str, str] = {}
    # What `accuracy` and its like hold. For a target that is a number, that is R².
    score: str = "accuracy"
    # On the test rows.
    accuracy: float
    undefended_accuracy: float
    undefended_attacks: dict[str, dict[Metric, Attack]] = {}
    task_majority: float
    fairness: dict[str, dict[str, float]]
    # On the validation rows.
    undefended: Trial
    trials: tuple[Trial, ...]
    # What `tilted` gives at each strength, and what that says of this model.
    limit: tuple[Trial, ...] = ()
    outlook: str = ""
    goal_met: bool
    conclusion: str
    audit: Audit

    def held_out_lines(self) -> list[str]:
        return held_out_lines(self)

    def text(self) -> str:
        return fit_text(self)

    def plot(self) -> bytes:
        return search_plot(self)


def trials_table(report: FitReport) -> str:
    rows = [
        [
            "undefended",
            percent(report.undefended.accuracy),
            percent(report.undefended.leak),
            "–",
            "",
        ]
    ]
    for trial in sorted(report.trials, key=lambda trial: trial.strength):
        note = (
            "chosen"
            if trial.strength == report.strength
            else ""
            if trial.status == "ok"
            else trial.status
        )
        rows.append(
            [
                f"{trial.strength:g}",
                *map(percent, (trial.accuracy, trial.leak, trial.leak_bound)),
                note,
            ]
        )
    return text_table(["Strength", report.score.capitalize(), "Leak", "Leak bound", ""], rows)


def held_out_lines(report: FitReport) -> list[str]:
    blind = f", majority class {report.task_majority:.1%}" if report.score == "accuracy" else ""
    return [
        f"{report.score.capitalize()} on {report.rows['test']:,} held-out rows: "
        f"{report.accuracy:.1%} (undefended {report.undefended_accuracy:.1%}{blind}).",
        *(
            f"The undefended model gives {printable(name)} away with "
            + " and ".join(f"{a.accuracy:.1%} {METRIC_NAMES[m]}" for m, a in attacks.items())
            + "."
            for name, attacks in report.undefended_attacks.items()
        ),
        *(
            f"Fairness across {printable(name)}: I(ŷ;s) {figures['mi_prediction']:.4f} nats, "
            f"average SPD {figures['avg_spd']:.3f}"
            + (
                f" over deciles, means {figures['mean_gap']:.4g} apart."
                if "mean_gap" in figures
                else "."
            )
            for name, figures in report.fairness.items()
        ),
    ]


def columns_text(columns: dict[str, str]) -> list[str]:
    kinds = dict.fromkeys(columns.values())
    lines = [
        f"  {kind}: {printable(column_list([n for n, k in columns.items() if k == kind]))}"
        for kind in kinds
    ]
    return (
        [
            "\n".join(
                ["The columns were read as below. --categorical and --numeric change that.", *lines]
            )
        ]
        if lines
        else []
    )


def fit_text(report: FitReport) -> str:
    search = (
        f"On {report.rows['validation']:,} validation rows, in percent:\n\n{trials_table(report)}"
    )
    held_out = "\n".join(held_out_lines(report))
    parts = [search, report.outlook, held_out, audit_text(report.audit), report.conclusion]
    return "\n\n".join(filter(None, [*columns_text(report.columns), *parts]))


def search_plot(report: FitReport) -> bytes:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(title="The trade-off on the validation rows, by strength")
    series = [
        ("undefended", [report.undefended], "s", COLOURS[0]),
        (report.method, [t for t in report.trials if t.status == "ok"], "o", COLOURS[5]),
        ("collapsed", [t for t in report.trials if t.status == "collapsed"], "X", COLOURS[7]),
        ("chosen", [t for t in report.trials if t.strength == report.strength], "*", COLOURS[4]),
    ]
    for label, trials, marker, colour in series:
        points = [(100 * (t.accuracy or 0), 100 * (t.leak or 0)) for t in trials]
        if points:
            size = 16 if label == "chosen" else 7
            axes.plot(
                *zip(*points, strict=True), marker, color=colour, markersize=size, label=label
            )
        for trial, point in zip(trials, points, strict=True):
            if label not in ("undefended", "chosen"):
                axes.annotate(
                    f"{trial.strength:g}",
                    point,
                    (-4, 10),
                    textcoords="offset points",
                    fontsize=8,
                    rotation=90,
                )
    axes.margins(0.12)
    limit = [trial for trial in report.limit if trial.accuracy is not None]
    draw_limit(axes, [t.accuracy or 0 for t in limit], [t.leak or 0 for t in limit])
    finish_axes(
        axes, f"Task {report.score} (%), higher is better", "Estimated leak (%), lower is better"
    )
    figure.legend(loc="outside right center", frameon=False)
    return render(figure)
