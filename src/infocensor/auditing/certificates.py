"""An audit's certificates, and their test against its attacks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from infocensor.auditing.sample import AuditSample
from infocensor.evaluation.results import METRIC_NAMES
from infocensor.evaluation.scoring import Predictions
from infocensor.evaluation.threat_model import ThreatModel
from infocensor.leakage.certificate import Certificate, Metric
from infocensor.serving.folder import TRAINING_ROWS

NO_TRAINING_ROWS = f"without a readable {TRAINING_ROWS}, new rows cannot be told from seen ones"

Certificates = Mapping[tuple[ThreatModel, Metric], Certificate | None]


def why_no_certificate(sample: AuditSample, threat_model: ThreatModel) -> str | None:
    """Returns the reason why no bound can be given against this adversary, if there is one."""
    if sample.encoder is None:
        return "it needs the encoder's noise, so give --model and raw inputs"
    aggregator = sample.aggregator.holding(threat_model.records)
    if reason := aggregator.no_certificate(sample.releases):
        return reason
    if sample.encoder.seen is None:
        return NO_TRAINING_ROWS
    if len(sample.labels.codes[aggregator.sample(sample.unseen)].unique()) < 2:
        return "the model has seen these rows, so give rows that it has not"
    return sample.encoder.no_certificate


def certify(sample: AuditSample, threat_model: ThreatModel, metric: Metric) -> Certificate | None:
    """Returns a bound on any attack by this adversary, from people who are new to the model."""
    if sample.encoder is None or why_no_certificate(sample, threat_model):
        return None
    certificate = sample.aggregator.holding(threat_model.records).certify(
        sample.releases,
        sample.unseen,
        releases=threat_model.releases,
        metric=metric,
        confidence=sample.options.confidence,
        seed=sample.options.seed,
    )
    # New records that look like seen ones were left out, so the bound counts them as revealed.
    left_out, ambiguous = np.array([sample.ambiguous_share]), sample.encoder.ambiguous
    if metric == "balanced" and ambiguous is not None and ambiguous.any():
        codes = sample.labels.codes.numpy()
        by_class = np.bincount(codes, ambiguous) / np.bincount(codes)
        left_out = np.minimum(1, left_out * by_class / ambiguous.mean())
    bound = left_out.mean() + (1 - left_out.min()) * certificate.upper_bound
    return replace(certificate, upper_bound=min(1.0, float(bound)))


def refutation(
    sample: AuditSample, certificates: Certificates, attacks: Mapping[ThreatModel, Predictions]
) -> str | None:
    """Tests each bound against the attack on its own people, and describes the first that fails."""
    rows = sample.unseen
    if sample.aggregator.records is None:
        # A certificate counts each person once, so an attack on rows is scored on one of each.
        rows = sample.aggregator.sample(rows)
    if not torch.isin(sample.rows.test, rows).any():
        return None
    for (threat_model, metric), certificate in certificates.items():
        if certificate is None:
            continue
        scorer = sample.aggregator.holding(threat_model.records).scorer
        scorer, predictions = scorer.restricted_to(rows, attacks[threat_model])
        attack = scorer.headline(predictions, metric)
        if attack.low > certificate.upper_bound:
            return (
                f"THE CERTIFICATE IS REFUTED. It allows {certificate.upper_bound:.1%} "
                f"{METRIC_NAMES[metric]}, but '{attack.name}' got {attack.accuracy:.1%} (at "
                f"least {attack.low:.1%}). Either the rows are not independent and new, or "
                "the releases are not what the certificate assumes. Do not deploy on it."
            )
    return None
