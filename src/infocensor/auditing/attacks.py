"""Runs all of an audit's attacks and certificates for one attribute, side by side."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from infocensor.auditing.caveats import MIN_SHARE_WITH_RECORDS
from infocensor.auditing.certificates import Certificates, certify
from infocensor.auditing.sample import AuditSample
from infocensor.data.splits import MIN_UNSEEN
from infocensor.evaluation.evaluator import merged
from infocensor.evaluation.scenarios import RawInputs, attack_resends, attack_with_inputs
from infocensor.evaluation.scoring import Predictions
from infocensor.evaluation.threat_model import ThreatModel
from infocensor.leakage.certificate import Metric
from infocensor.models.release import GaussianRelease, Release
from infocensor.support.processes import parallel_map

# The numbers of releases and of records that are measured beside the ones that were asked for.
RELEASE_COUNTS, RECORD_COUNTS = (1, 4, 16, 64), (1, 4, 16, 64, 256)

# Functions to run, grouped under what they attack.
Work = dict[Hashable, list[Callable[[], Any]]]


class Outcome(NamedTuple):
    """The attackers' logits and the certificates, from which an audit is scored."""

    # The adversaries that hold one record several times, and those that hold several records.
    by_releases: list[ThreatModel]
    by_records: list[ThreatModel]
    predictions: dict[ThreatModel, Predictions]
    certificates: Certificates
    # The audited adversary's attacks on each record, before a person's are combined.
    on_records: Predictions
    on_raw_input: Predictions
    on_noiseless_mean: Predictions


def attack_and_certify(sample: AuditSample) -> Outcome:
    """Attacks and bounds the adversary that was asked for, and some weaker and stronger ones."""
    adversary, aggregator = sample.evaluator.adversary, sample.aggregator
    by_releases, by_records = _varying_releases(adversary), _varying_records(sample)
    threat_models = list(dict.fromkeys([*by_releases, *by_records]))
    wanted: list[tuple[ThreatModel, Metric]] = [(each, "accuracy") for each in threat_models]
    wanted.append((adversary, "balanced"))

    # The longest work comes first.
    work = _attacks_on_records(sample, [each.releases for each in by_releases])
    work |= _attacks_on_people(sample, by_records)
    work["certificates"] = [partial(certify, sample, *key) for key in wanted]
    done = _run_all(work)

    for decensoring, on_inputs in done["with inputs"]:
        done["releases", 1].append(decensoring)
        done["raw input"].append(on_inputs)

    def on_records(releases: int) -> Predictions:
        # An attacker that holds several releases may also look at only one.
        return merged(done["releases", 1] + done["releases", releases])

    def on_people(threat_model: ThreatModel) -> Predictions:
        holding = aggregator.holding(threat_model.records)
        pooled = holding.pooled(on_records(threat_model.releases))
        return holding.with_summaries(pooled, merged(done["summaries", threat_model]))

    one_record = aggregator.holding(by_releases[0].records)
    return Outcome(
        by_releases,
        by_records,
        predictions={each: on_people(each) for each in threat_models},
        certificates=dict(zip(wanted, done["certificates"], strict=True)),
        on_records=on_records(adversary.releases),
        on_raw_input=aggregator.with_summaries(
            aggregator.pooled(merged(done["raw input"])), merged(done["raw summaries"])
        ),
        on_noiseless_mean=one_record.pooled(merged(done["noiseless mean"])),
    )


def _run_all(work: Work) -> dict[Hashable, list[Any]]:
    """Returns each group's results. A group with no work gives an empty list."""
    keyed = [(key, function) for key, functions in work.items() for function in functions]
    results = parallel_map([function for _, function in keyed])
    done = defaultdict(list)
    for (key, _), result in zip(keyed, results, strict=True):
        done[key].append(result)
    return done


def _varying_releases(adversary: ThreatModel) -> list[ThreatModel]:
    """Returns adversaries with one record of a person. Resends are measured only on request."""
    counts = sorted({*RELEASE_COUNTS, adversary.releases}) if adversary.releases > 1 else [1]
    records = None if adversary.records is None else 1
    return [replace(adversary, records=records, releases=count) for count in counts]


def _varying_records(sample: AuditSample) -> list[ThreatModel]:
    """Returns adversaries with more and more records of a person, up to the audited one."""
    adversary = sample.evaluator.adversary
    # Too few people have more records than this.
    most = float(np.quantile(sample.aggregator.sizes, 1 - MIN_SHARE_WITH_RECORDS))
    counts = RECORD_COUNTS if sample.options.by_records else RECORD_COUNTS[:1]
    fewer = [count for count in counts if count < min(adversary.records or 1, most + 1)]
    return [*(replace(adversary, records=count) for count in fewer), adversary]


def _attacks_on_records(sample: AuditSample, release_counts: list[int]) -> Work:
    evaluator, releases, encoder = sample.evaluator, sample.releases, sample.encoder
    work: Work = {}
    on_one_release = evaluator.planned("full", releases)
    if encoder is not None:
        record = encoder.record
        layout, has_no_target = record.inputs, not record.task.predicts
        inputs = RawInputs(encoder.inputs, layout.kind, layout.size, record.network, has_no_target)
        work["with inputs"] = [partial(attack_with_inputs, evaluator, releases, inputs)]
        on_one_release.insert(0, partial(_attack_without_training_rows, sample))
    elif sample.raw is not None:
        work["raw input"] = [partial(evaluator.attack, "screening", Release(sample.raw))]
    work["releases", 1] = [*on_one_release]
    if isinstance(releases, GaussianRelease):
        for count in release_counts[1:]:
            work["releases", count] = [partial(_attack_resends, sample, releases, count)]
    if releases.noisy and len(release_counts) > 1:
        work["noiseless mean"] = [partial(_attack_noiseless_mean, sample)]
    return work


def _attacks_on_people(sample: AuditSample, threat_models: list[ThreatModel]) -> Work:
    """Returns the attacks on summaries of a person's records, such as their mean."""
    adversary, work = sample.evaluator.adversary, Work()
    averaged = sample.releases.averaged(adversary.releases, sample.options.seed)
    for threat_model in reversed(threat_models):
        aggregator = sample.aggregator.holding(threat_model.records)
        if aggregator.pools:
            attack = partial(aggregator.summaries, averaged, few=threat_model != adversary)
            work["summaries", threat_model] = [attack]
    if sample.raw is not None and sample.aggregator.pools:
        work["raw summaries"] = [partial(sample.aggregator.summaries, Release(sample.raw))]
    return work


def _attack_without_training_rows(sample: AuditSample) -> Predictions:
    """Trains attackers on rows that are new to the encoder, since memorised ones may mislead."""
    if sample.trained is None:
        return {}
    train = sample.rows.train
    new = train[~sample.trained[train.numpy()]]
    if not MIN_UNSEEN <= len(new) < len(train):
        return {}
    evaluator = replace(sample.evaluator, rows=sample.rows._replace(train=new))
    predictions = evaluator.attack("screening", sample.releases)
    return {f"{name}, without training rows": logits for name, logits in predictions.items()}


def _attack_resends(sample: AuditSample, releases: GaussianRelease, count: int) -> Predictions:
    predictions = attack_resends(sample.evaluator, releases, count)
    average = releases.averaged(count, sample.options.seed)
    # A verdict rests on the count that was asked for, so that one faces every attacker.
    if count == sample.options.releases:
        on_average = sample.evaluator.attack("full", average)
    else:
        on_average = _invert_encoder(sample, average)
    return predictions | {f"{name} on the average": logits for name, logits in on_average.items()}


def _attack_noiseless_mean(sample: AuditSample) -> Predictions:
    """Attacks the release without its noise, which averaging many resends would approach."""
    mean = Release(sample.releases.mean)
    return sample.evaluator.attack("screening", mean) | _invert_encoder(sample, mean)


def _invert_encoder(sample: AuditSample, releases: Release) -> Predictions:
    """Runs the attackers that are strongest against a model with no target, if this is one."""
    if sample.trained is None:
        return {}
    return sample.evaluator.attack("embedding screening", releases)
