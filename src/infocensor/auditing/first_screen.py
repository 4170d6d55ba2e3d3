"""The first screen of an audit, which is the same in the terminal, on the page and on the card.

It says whether the release passes, what can be read, what was assumed and not tested, and what to
do next.
"""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from infocensor.auditing import explanations, listings, sample_size, wording
from infocensor.auditing.findings import Audit
from infocensor.auditing.risk_rows import (
    RISK_FLAGS,
    RISK_NAMES,
    RiskRow,
    has_result,
    risk_rows,
    scored_people,
)
from infocensor.evaluation.results import METRIC_NAMES, PASSES
from infocensor.support.pages import render_page
from infocensor.support.text import markdown_cell, printable, text_table

HEADER = ("Risk", "Raw input", "This release", "Chance", "Status")
MAX_NAMED_COLUMNS, TERMINAL_WIDTH = 12, 100


class FitOutcome(NamedTuple):
    """What `fit` adds to the first screen of its model's audit."""

    # Why the fit missed its goal, if it did.
    failure: str | None
    # Whether nothing but an inconclusive audit stands in its way.
    is_undecided: bool
    notes: list[tuple[str, str]]


class FirstScreen(NamedTuple):
    """An audit's outcome. `kind` is its verdict or "refuted", and a CSS class of the page."""

    kind: str
    outcome: str
    reason: str
    rows: list[tuple[str, ...]]
    notes: list[tuple[str, str]]

    def text(self) -> str:
        """Returns it for a terminal."""
        from tabulate import tabulate  # Slow to import.

        def wrapped(line: str) -> str:
            return textwrap.fill(
                printable(line),
                TERMINAL_WIDTH,
                subsequent_indent="  ",
                break_on_hyphens=False,
                break_long_words=False,
            )

        table = tabulate([map(printable, row) for row in self.rows], HEADER, disable_numparse=True)
        notes = "\n".join(wrapped(f"{label}: {text}") for label, text in self.notes)
        return "\n\n".join([wrapped(f"{self.outcome}: {self.reason}"), table, notes])

    def markdown(self) -> str:
        """Returns it for the model card."""
        notes = (
            f"- **{markdown_cell(label)}:** {markdown_cell(text)}" for label, text in self.notes
        )
        headline = f"**{self.outcome}:** {markdown_cell(self.reason)}"
        return "\n\n".join([headline, text_table(HEADER, self.rows, len(HEADER)), "\n".join(notes)])

    def html(self) -> str:
        """Returns it as a piece of HTML with its own style, for the page and for a notebook."""
        return render_page(
            "infocensor.auditing", {}, "first_screen.html", screen=self, header=HEADER
        )


def _status(row: RiskRow) -> str:
    if row.attack is None and row.verdict is None:
        return "not tested"
    if row.verdict is None:
        return "above chance, no threshold" if row.is_above_chance else "no threshold"
    word = {"leaks": "FAIL", "inconclusive": "cannot tell", "certified": "certified"}
    threshold = (
        ""
        if row.attack is None or row.threshold is None
        else f" (threshold {wording.rate(row.threshold)})"
    )
    return word.get(row.verdict, "pass") + threshold


def _cells(row: RiskRow) -> tuple[str, ...]:
    if row.attack is None:
        return row.name, "–", "–", "–", _status(row)
    result = wording.rate_with_interval(*row.attack)
    raw, chance = wording.rate(row.unprotected), wording.rate(row.baseline)
    return f"{row.name} ({row.metric})", raw, result, chance, _status(row)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _actions(rows: list[RiskRow]) -> str:
    return _listed([row.name[0].lower() + row.name[1:] for row in rows])


def _reason(audit: Audit, rows: list[RiskRow]) -> str:
    """Completes the headline, after the outcome."""
    if audit.errors:
        return "an attack beat the certificate, so it does not hold."
    if audit.verdict is None:
        readable = [row for row in rows if row.is_above_chance]
        if not readable:
            return "no threshold was set. No attack is clearly better than chance."
        return f"no threshold was set. A server can {_actions(readable)} better than by chance."
    if audit.verdict == "too_inaccurate":
        return "the task is less accurate than you asked for."
    deciding = _actions([row for row in rows if row.verdict == audit.verdict])
    if audit.verdict == "leaks":
        return f"a server can {deciding} better than the threshold allows."
    if audit.verdict == "inconclusive":
        if not deciding:
            return "the task may be less accurate than you asked for."
        return f"this audit cannot show how well a server can {deciding}."
    gated = _actions([row for row in rows if row.verdict in PASSES])
    reason = f"no attacker can {gated} better than the threshold allows."
    if audit.attributes and "exposure" in audit.metrics and len(audit.metrics) > 1:
        reason += " Exposure was tested only by our attacks."
    if audit.verdict == "no_leak_found":
        reason = (
            f"our attacks cannot {gated} better than the threshold allows. Better ones may exist."
        )
    if open_risks := [row for row in rows if row.verdict is None and row.is_above_chance]:
        reason += f" A server beats chance when it tries to {_actions(open_risks)}, "
        reason += "for which no threshold was set."
    return reason


def _exposed(audit: Audit) -> Iterator[str]:
    """Yields who can be read: the most exposed class, and from how few records."""
    for name, section in audit.attributes.items():
        if not has_result(section):
            continue
        if (worst := section.most_exposed()) and worst.low > 0:
            yield f"For {name}, an attacker picks out {wording.exposure_rates(worst)}."
        elif worst:
            yield f"No class of {name} can clearly be singled out."
        if small := listings.small_classes(section):
            yield small
        if (records := wording.first_leak(section)) is not None:
            count = "one record" if records == 1 else f"{records:,} records"
            yield f"The leak of {name} shows from {count} of a person."


def _assumptions(audit: Audit) -> str:
    sentences = [f"That {wording.assumed(audit)}."]
    if audit.all_new:
        sentences.append(
            "You stated with --all-new that the model never saw these rows, which was not checked."
        )
    if audit.attributes:
        people = max(map(scored_people, audit.attributes.values()))
        is_known = not audit.group or audit.format_version >= 4
        scored = f", scored on {people:,} {'people' if is_known else 'rows'}"
        sentences.append(f"Attributes are inferred from {wording.coverage(audit)}{scored}.")
        held = [section.people.records for section in audit.attributes.values() if section.people]
        if max(held, default=1) > wording.covered_records(audit):
            sentences.append(
                "The few people with more records were attacked on all of theirs, but are too few "
                "for a verdict of their own."
            )
    if audit.budget is not None:
        metrics = _listed([METRIC_NAMES[metric] for metric in audit.metrics])
        sentences.append(f"The budget is {audit.budget:g} points over chance, in {metrics}.")
    return " ".join([*sentences, f"Intervals are at {100 * audit.confidence:g}% confidence."])


def _not_tested(audit: Audit, rows: list[RiskRow]) -> Iterator[tuple[str, str]]:
    scope = []
    if columns := list(audit.other_columns):
        if len(columns) > MAX_NAMED_COLUMNS:
            columns[MAX_NAMED_COLUMNS:] = [f"{len(columns) - MAX_NAMED_COLUMNS:,} more"]
        scope.append(f"whether a server can infer {_listed(columns)}")
    if audit.attributes:
        records = wording.covered_records(audit)
        scope.append(
            f"people with more than {'one record' if records == 1 else f'{records:,} records'}"
        )
    if any(section.repeated for _, section in audit.sections()) and not audit.keyed:
        sent = "once" if audit.releases == 1 else f"{audit.releases:,} times"
        scope.append(f"a record that is sent more than {sent} with fresh noise")
    text = "; ".join([*scope, "what a server knows from other sources"])
    yield "Not tested", f"{text[0].upper()}{text[1:]}."
    for row in rows:
        if row.note:
            label = "may be understated" if row.attack else "has no result"
            yield f"'{row.name}' {label}", f"{row.note[0].upper()}{row.note[1:]}."


def _what_would_settle(audit: Audit, rows: dict[str, RiskRow]) -> str:
    """Returns the step that settles the first inconclusive gate."""
    for issue in audit.issues:
        if issue.severity == "caveat":
            return str(issue)
    for _, section in audit.sections():
        if section.verdict == "inconclusive":
            return explanations.what_would_settle(section) or explanations.explanation(section)
    for name, flag in RISK_FLAGS.items():
        row = rows[name]
        if row.verdict != "inconclusive":
            continue
        if row.note or row.attack is None:
            return f"Settle the note on '{RISK_NAMES[name]}' above, or leave out {flag}."
        gate = sample_size.Gated(row.attack, row.baseline or 0, row.threshold or 0)
        return sample_size.advice([gate], audit.rows, "rows", flag) or f"Lower {flag}."
    return "Give more rows, to narrow the interval of the task's accuracy."


def _next_step(audit: Audit, rows: dict[str, RiskRow], *, is_fit: bool) -> str:
    has_model = audit.seen_rows is not None
    if audit.errors:
        return (
            "Take this model out of use, and check that the audited rows are new and independent."
        )
    if audit.verdict == "inconclusive":
        return f"Do not ship this yet. {_what_would_settle(audit, rows)}"
    if audit.verdict == "too_inaccurate":
        return "Fit again with a lower --strength, or with --max-accuracy-loss."
    if audit.verdict == "leaks":
        if any(section.verdict == "leaks" for _, section in audit.sections()):
            action = "Fit again" if has_model else "Train an encoder that hides it"
            budget = f"--budget {audit.budget:g}"
            return f"Do not ship this. {action} with `infocensor fit`, and give that {budget}."
        if rows["membership"].verdict == "leaks":
            return "Do not ship this. Fit again on more people, or with fewer --epochs."
        return (
            "Do not ship this. If the server needs only a class, `infocensor fit --target COL "
            "--method tilted` sends nothing else."
        )
    if audit.verdict is None:
        flags = [flag for name, flag in RISK_FLAGS.items() if rows[name].attack and not is_fit]
        if audit.attributes:
            flags.insert(0, "--budget")
        if not flags:
            return "Give what the notes above ask for."
        step = f"For a verdict, set a threshold in points over chance with {_listed(flags)}."
        return f"{step} To ship it as it is, run `infocensor export`." if is_fit else step
    if has_model:
        return "If you accept what was not tested, run `infocensor export` on the model's folder."
    return "If you accept what was not tested, ship it. Audit again when the encoder changes."


def first_screen(audit: Audit, fit: FitOutcome | None = None) -> FirstScreen:
    """Returns the first screen of an audit, or of the `fit` that made it."""
    by_key = risk_rows(audit)
    rows, kind = list(by_key.values()), "refuted" if audit.errors else audit.verdict or "measured"
    outcome = "FAIL" if audit.errors else wording.OUTCOMES[audit.verdict]
    reason, next_step = _reason(audit, rows), _next_step(audit, by_key, is_fit=fit is not None)
    if fit and fit.failure and not (fit.is_undecided and audit.verdict == "inconclusive"):
        kind, outcome, reason = "leaks", "FAIL", f"the fit missed its goal. {fit.failure}"
        next_step = (
            "Do not ship this. Fit again with a looser goal, another --method or more people."
        )
    notes = list(fit.notes) if fit else []
    if audit.utility:
        notes.append(("Task", wording.utility_line(audit.utility)))
    elif audit.task_accuracy and not fit:
        notes.append(("Task", f"The model is {wording.interval(audit.task_accuracy)} accurate."))
    if audit.neighbours and not fit:
        notes.append(("Search", wording.neighbours_line(audit.neighbours)))
    if exposed := " ".join(_exposed(audit)):
        notes.append(("Who can be read", exposed))
    notes += [
        ("Assumed", _assumptions(audit)),
        *_not_tested(audit, rows),
        ("Next", next_step),
    ]
    return FirstScreen(kind, outcome, reason, list(map(_cells, rows)), notes)
