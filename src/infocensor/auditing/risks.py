"""Measures each risk that an audit's input allows, and applies its gate."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.inputs import AuditInput, Options
from infocensor.auditing.model_losses import model_losses, target_labels
from infocensor.auditing.verdicts import verdict
from infocensor.checks.issue import Issue, caveat, warning
from infocensor.data.dataset import AttackRows
from infocensor.data.raw import texts
from infocensor.data.splits import MIN_GROUPS, MIN_UNSEEN, audit_rows
from infocensor.evaluation.results import PASSES, Attack
from infocensor.models.release import Release
from infocensor.risks.linking import linking
from infocensor.risks.matching import record_matching
from infocensor.risks.membership import membership, reference_losses
from infocensor.risks.results import NotTested, Risk, RiskName, RiskResult
from infocensor.risks.text_recovery import text_recovery
from infocensor.support.keys import turned
from infocensor.support.processes import parallel_map

# Each test text holds several words, so this attack needs fewer test rows than the others.
TEXT_TEST_SHARE = 0.2
# With --unlinked, linking this far above chance contradicts the user's assertion.
LINKABLE = 0.05

# The attack on the releases, and the same attack on the raw input if the audit has that.
Attacks = list[Callable[[], RiskResult]]

# With this gain over chance in linking, the assertion of --unlinked is taken as disproved.
MOSTLY_LINKABLE = 0.5
# Membership is tested only if at most this share of the apparent members may be new people.
MAX_FALSE_MEMBERS = 0.2


def _not_tested(reason: str) -> Attacks:
    return [partial(NotTested, not_tested=reason)]


class _Risks:
    """Decides for each risk whether this input allows its attack, and on which rows."""

    def __init__(self, audited: AuditInput, options: Options) -> None:
        self.audited, self.options, self.encoder = audited, options, audited.encoder
        self.people = audited.table.group_numbers()

    @cached_property
    def releases(self) -> Release:
        """What the server holds of each record, after averaging any resends."""
        return self.audited.releases.averaged(self.options.releases, self.options.seed)

    def _rows(self, test_share: float | None = None) -> AttackRows:
        strata, rng = np.zeros_like(self.people), np.random.default_rng(self.options.seed)
        return audit_rows(strata, self.people, self.audited.seen_people(), rng, test_share)

    def _on_both(self, attack: Callable[[Release], RiskResult], releases: Release) -> Attacks:
        raw = [] if self.audited.raw is None else [partial(attack, Release(self.audited.raw))]
        return [partial(attack, releases), *raw]

    def text(self) -> Attacks:
        if (column := self.audited.texts) is None:
            return _not_tested("if the records are texts, name their column with --source-text")
        rows = self._rows(TEXT_TEST_SHARE)
        known = self.options.threat_model.known_rows(rows, self.options.seed)

        def attack(releases: Release) -> RiskResult:
            return text_recovery(
                releases,
                texts(column).tolist(),
                rows,
                self.people,
                confidence=self.options.confidence,
                seed=self.options.seed,
                show_words=self.options.show_words,
            )

        return self._on_both(attack, self.releases.seen_with(known))

    def matching(self) -> Attacks:
        if self.encoder is None and not self.audited.is_embedded:
            return _not_tested("it needs the encoder, so give --model, or --text with --backbone")
        if self.options.personal and not self.options.known:
            return _not_tested(
                "one rotated record cannot be matched, but the cosines among several can, and we "
                "do not attack those"
            )
        is_new = ~self.audited.seen_people()
        rows = np.flatnonzero(is_new) if is_new.sum() >= MIN_UNSEEN else np.arange(len(is_new))
        contents = self.encoder.contents if self.encoder else self.releases.mean
        known = self.options.threat_model.known_rows(self._rows(), self.options.seed)

        def attack(releases: Release) -> RiskResult:
            return record_matching(
                releases,
                contents,
                torch.from_numpy(rows),
                self.people,
                confidence=self.options.confidence,
                seed=self.options.seed,
            )

        releases = self.releases.seen_with(known)
        if self.encoder is None:
            return [partial(attack, releases)]
        return [partial(attack, releases), partial(attack, Release(self.encoder.inputs))]

    def linking(self) -> Attacks:
        if not self.options.grouped:
            return _not_tested("it needs each row's person as --group")
        releases, rows = self.releases, self._rows()
        if self.options.personal:
            # A person's records share one rotation, so they can be linked by the bytes sent.
            keys = [f"the audit's own key {person}".encode() for person in self.people]
            releases = Release(torch.from_numpy(turned(releases.mean.numpy(), keys)))

        def attack(releases: Release) -> RiskResult:
            options = self.options
            return linking(
                releases,
                rows,
                self.people,
                options.records,
                confidence=options.confidence,
                seed=options.seed,
            )

        return self._on_both(attack, releases)

    def membership(self) -> Attacks:
        if self.encoder is None:
            return _not_tested("it needs --model, and a table with some of its training rows")
        if not self.encoder.record.task.predicts:
            return _not_tested("we attack only the loss of a model that has a target")
        if self.encoder.seen is None or not self.encoder.seen.any():
            return _not_tested("no row of this table is known to be a training row")
        if self.encoder.ambiguous_share > MAX_FALSE_MEMBERS * self.encoder.seen.mean():
            return _not_tested(
                "many people have equal inputs, so a row that matches a training row may be "
                "someone else's. The model's own audit.html has this measurement"
            )
        return [self._attack_membership]

    def _attack_membership(self) -> RiskResult:
        encoder = self.encoder
        assert encoder is not None and encoder.seen is not None
        if (target := target_labels(self.audited.table, encoder.record)) is None:
            return NotTested(not_tested=f"it needs the model's target, '{encoder.record.target}'")
        is_member = encoder.seen if encoder.trained is None else encoder.trained
        # Rows that only tuned the model are neither members nor new.
        kept = (is_member | ~self.audited.seen_people()) & target.notna().to_numpy()
        if not kept.any():
            return NotTested(not_tested=f"no row has a known value of '{target.name}'")
        audited = self.audited.take(pd.Series(kept, target.index))
        losses, labels = model_losses(audited, target[kept])
        people, reference = self.people[kept], None
        if audited.raw is not None and len(np.unique(people)) >= MIN_UNSEEN:
            reference = reference_losses(audited.raw, labels, people, self.options.seed)
        result = membership(
            losses, reference, is_member[kept], people, confidence=self.options.confidence
        )
        if isinstance(result, Risk) and encoder.trained is None:
            reason = "this model does not record which rows only tuned it. Fit it again"
            return result.model_copy(update={"caveat": reason})
        return result


def _with_verdict(result: RiskResult, points: float | None, *, has_caveats: bool) -> RiskResult:
    """Compares a result with its pass threshold, which is its baseline plus `points`."""
    if points is None:
        return result
    if isinstance(result, NotTested):
        return result.model_copy(update={"verdict": "inconclusive"})
    threshold = min(1.0, result.baseline + points / 100)
    attack = Attack(name="", accuracy=result.value, low=result.low, high=result.high)
    outcome = verdict(attack, result.certified, threshold)
    if outcome in PASSES and (has_caveats or result.caveat):
        outcome = "inconclusive"
    return result.model_copy(update={"limit": threshold, "verdict": outcome})


def audit_risks(
    audited: AuditInput, options: Options, *, has_caveats: bool
) -> dict[RiskName, RiskResult]:
    """Returns each risk's result, or why it was not tested.

    If the input `has_caveats`, no gate passes.
    """
    risks = _Risks(audited, options)
    planners: dict[RiskName, Callable[[], Attacks]] = {
        "text": risks.text,
        "matching": risks.matching,
        "linking": risks.linking,
        "membership": risks.membership,
    }
    too_few = _not_tested(f"it needs {MIN_GROUPS} people")
    has_people = len(np.unique(risks.people)) >= MIN_GROUPS
    planned = {name: plan() if has_people else too_few for name, plan in planners.items()}
    if audited.texts is not None:
        options.progress("recovering words")
    attacks = [attack for its_attacks in planned.values() for attack in its_attacks]
    # With no model, text or group there is nothing to run, and no need to fork.
    is_slow = audited.encoder is not None or audited.texts is not None or options.grouped
    done = iter(parallel_map(attacks) if is_slow else [attack() for attack in attacks])
    results = {}
    for name, its_attacks in planned.items():
        result, *on_raw_input = (next(done) for _ in its_attacks)
        if isinstance(result, Risk) and on_raw_input and isinstance(on_raw_input[0], Risk):
            result = result.model_copy(update={"unprotected": on_raw_input[0].value})
        results[name] = _with_verdict(
            result, options.risk_limits.get(name), has_caveats=has_caveats
        )
    return results


def linking_issues(result: RiskResult, options: Options) -> Iterator[Issue]:
    """Yields an issue if the releases contradict --unlinked: a caveat if most can be linked."""
    if options.unlinked and isinstance(result, Risk) and result.low > result.baseline + LINKABLE:
        issue = caveat if result.low > result.baseline + MOSTLY_LINKABLE else warning
        yield issue(
            "linkable",
            f"You asserted --unlinked, but a record is linked to its person {result.value:.0%} of "
            f"the time among {result.candidates} people, by its release alone.",
            "Audit without --unlinked.",
        )
