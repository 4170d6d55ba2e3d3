"""`fit` with no target: the least leak at which an embedding still has its neighbours."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from infocensor.auditing.findings import Audit, weakest
from infocensor.auditing.section import Section
from infocensor.auditing.subject import Subject
from infocensor.auditing.wording import mode_of
from infocensor.fitting.conclusion import Finding, goal_finding, known_leak
from infocensor.fitting.geometry_report import Compared, GeometryReport
from infocensor.fitting.geometry_search import (
    GeometrySearch,
    better_of,
    bisect,
    choose,
    geometry_bench,
    validation_neighbours,
)
from infocensor.fitting.held_out import held_out_audit
from infocensor.fitting.probes import blind_probe, probe_accuracy
from infocensor.fitting.reports import with_leak
from infocensor.fitting.request import Request
from infocensor.fitting.search import Goal, Trial
from infocensor.fitting.trials import Bench
from infocensor.leakage.geometry import neighbours_kept
from infocensor.models.censor import Censor
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.networks import Residual
from infocensor.models.release import Release, encode_all
from infocensor.serving.model import Model
from infocensor.serving.noise import trial_noise
from infocensor.support.errors import InputError
from infocensor.tables.labels import Labels

# A release that keeps no more than this many times the neighbours that chance would is useless.
USEFUL_FACTOR = 2.0


def _baselines(bench: Bench, kept: float) -> dict[str, Censor | None]:
    """The noise is as much as keeps the share `kept` of the validation rows' neighbours."""
    unit = bench.at_strength(METHODS["noise"], 1.0)
    spread = float(unit.censor.distribution(bench.data.inputs[:1]).scale.detach()[0, 0])
    scale = bisect(
        lambda own: validation_neighbours(bench, unit, own * spread) >= kept, 0.01, 30, 8
    )
    return {
        "raw": None,
        "LEACE": bench.at_strength(METHODS["leace"], 0.0).censor,
        "noise": bench.at_strength(METHODS["noise"], scale).censor,
    }


def _compared(
    censor: Censor | None,
    attacks: Mapping[str, float],
    request: Request,
    probes: Mapping[str, Labels],
) -> Compared:
    data, test = request.data, request.data.rows("test")
    sent = _sent(censor, data.inputs, request.options.seed).once()
    found = neighbours_kept(data.inputs[test], sent[test])
    return Compared(
        neighbours=found.kept,
        within_hundred=found.within_hundred,
        attacks=dict(attacks),
        probes={name: probe_accuracy(sent, data, labels) for name, labels in probes.items()},
    )


def _sent(censor: Censor | None, inputs: torch.Tensor, seed: int) -> Release:
    if censor is None:
        return Release(inputs)
    return encode_all(censor, inputs).send(
        lambda: torch.from_numpy(trial_noise(seed)(inputs, censor.dim, None))
    )


def _baseline_attacks(
    baselines: Mapping[str, Censor | None], subject: Subject, request: Request
) -> dict[str, dict[str, float]]:
    """On the rows that the audit scored, by the attackers that the search used."""
    found: dict[str, dict[str, float]] = {label: {} for label in baselines}
    sent = {n: _sent(own, subject.inputs, request.options.seed) for n, own in baselines.items()}
    for name, column in subject.chosen.sensitive.items():
        request.options.progress(f"{name}: attacking raw embeddings, LEACE and plain noise")
        section = Section(subject, [column], request.options)
        labelled = torch.tensor(column.notna().to_numpy())
        for label, releases in sent.items():
            attempts = section.attackers.searching(releases.take(labelled))
            found[label][name] = section.judge.best(attempts).accuracy
    return found


def _measured_budget(audit: Audit) -> Finding:
    budget = f"the budget of {audit.budget:g} points"
    verdict = weakest([found.verdict for _, found in audit.sections()])
    if verdict in ("no_leak_found", "certified"):
        return True, f"On held-out rows, no attack exceeded {budget}."
    if verdict == "leaks":
        return False, f"An attack EXCEEDS {budget} on held-out rows. Try --certified."
    return False, f"It is NOT SHOWN to be within {budget}: the audit is inconclusive."


def _findings(
    goal: Goal, best: Trial, audit: Audit, own: Compared, raw: Compared, *, certifiable: bool
) -> Iterator[Finding]:
    yield from ((False, error) for error in audit.errors)
    if goal.budget is not None:
        yield goal_finding(goal, best, True, audit) if certifiable else _measured_budget(audit)
    if goal.min_accuracy:
        met = own.neighbours >= goal.min_accuracy
        verb = "meets" if met else "MISSES"
        yield (
            met,
            f"It keeps {own.neighbours:.1%} of the neighbours, "
            f"which {verb} the goal of {goal.min_accuracy:.1%}.",
        )
    pool = audit.neighbours.pool if audit.neighbours else audit.scored_rows
    if own.neighbours <= min(0.5, USEFUL_FACTOR * 10 / pool):
        yield False, "It is OF NO USE: it keeps hardly more neighbours than chance would."
    for name, found in audit.attributes.items():
        attack, before = found.best_attack, raw.attacks[name]
        if certifiable and found.certified is not None and not found.vacuous:
            yield (
                True,
                f"No attacker can read {name} from a new record "
                f"with more than {found.certified:.1%}.",
            )
        elif certifiable:
            yield (
                False,
                f"NOT CERTIFIED for {name}: {found.certificate_note or 'the bound is vacuous'}.",
            )
        hides = attack.accuracy < before or attack.low <= found.majority
        yield (
            hides,
            f"The best attack on {name} gets {attack.accuracy:.1%}, against {before:.1%} on the "
            f"raw embedding and {found.majority:.1%} blind{'' if hides else ': it HIDES NOTHING'}.",
        )


def fit_geometry(
    request: Request,
    method: str,
    kind: type[Method[Any]],
    probes: Mapping[str, Labels],
    *,
    strength: float | None,
    min_neighbours: float | None,
    epochs: int | None,
    dim: int | None,
    centroids: int | None,
    pinned: bool,
) -> tuple[Model, GeometryReport]:
    """Unless the method is `pinned`, `selective` takes its place if that leaks less."""
    data, options = request.data, request.options
    if data.input_size < 2:
        raise InputError(
            "With no target, fit keeps the angles between rows, and needs two inputs or more."
        )
    bench = geometry_bench(
        Bench(data, data.people(), Residual(), options.seed, options=options), epochs
    )
    options.progress("attacking the raw embedding")
    undefended = bench.measure_inputs()
    goal = Goal((min_neighbours or 0) / 100, options.budget and options.budget / 100)
    kinds = {method: kind} | ({} if pinned else {"selective": METHODS["selective"]})
    searches = {n: GeometrySearch(bench, n, own, goal, dim, centroids) for n, own in kinds.items()}
    (searches[method] if pinned else better_of(*searches.values())).run(strength, undefended)
    trials = [trial for own in searches.values() for trial in own.trials.values()]
    if (best := choose(goal, trials, undefended)) is None:
        raise InputError("Every model diverged, so none is kept. Lower the strength.")
    method = str(best.method)
    trained = searches[method].method(best.strength, best.noise, count=best.centroids)
    model = request.model(method, trained)

    audit, subject = held_out_audit(model, request)
    baselines = _baselines(bench, best.accuracy or 0)
    attacks = _baseline_attacks(baselines, subject, request)
    attacks[method] = {n: found.best_attack.accuracy for n, found in audit.attributes.items()}
    censors = {**baselines, method: model.censor}
    compared = {n: _compared(own, attacks[n], request, probes) for n, own in censors.items()}
    certifiable = kind.release == "centroid"
    findings = list(
        _findings(goal, best, audit, compared[method], compared["raw"], certifiable=certifiable)
    )
    mode = "" if certifiable else mode_of(model.record)
    model = with_leak(model, known_leak(audit, findings[0]))
    return model, GeometryReport(
        mode="certified" if certifiable else "measured",
        method=method,
        strength=best.strength,
        schedule=bench.schedule,
        compared=compared,
        blind_probes={name: blind_probe(data, labels) for name, labels in probes.items()},
        undefended=undefended,
        trials=tuple(trials),
        chosen=best,
        goal_met=all(met for met, _ in findings),
        conclusion=" ".join([*(sentence for _, sentence in findings), mode]).strip(),
        audit=audit,
        **request.described(),
    )
