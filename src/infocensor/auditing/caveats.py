"""The reasons why an attribute's attacks may say too little. Any one of them overturns a pass."""

from collections.abc import Iterator

from infocensor.auditing.certificates import NO_TRAINING_ROWS
from infocensor.auditing.findings import AttributeAudit
from infocensor.auditing.sample import AuditSample
from infocensor.checks.issue import Issue, caveat
from infocensor.data.membership import RARE
from infocensor.tables.selection import Selection

# A number of records can be audited if at least this share of the people have so many.
MIN_SHARE_WITH_RECORDS = 0.05


def caveats(audit: AttributeAudit, sample: AuditSample, *, is_refuted: bool) -> Iterator[Issue]:
    """Yields each caveat that this attribute's audit has."""
    if sample.options.certified and audit.verdict == "no_leak_found":
        why = audit.certificate_note or "its bound lies above the threshold"
        yield caveat(
            "not_certified", f"No attack exceeded the threshold, but it is not certified: {why}."
        )
    if is_refuted:
        yield caveat("refuted", "An attack beat the certificate.")
    if sample.maybe_memorised and audit.verdict != "certified":
        yield _memorisation_caveat(sample)
    if audit.too_few_people:
        yield caveat(
            "too_few_people",
            f"Too few people: {audit.too_few_people}.",
            "Give more, or merge rare classes.",
        )
    yield from _record_caveats(sample)


def _memorisation_caveat(sample: AuditSample) -> Issue:
    cause, fix = "", "Give new rows"
    if sample.encoder is not None and sample.encoder.seen is None:
        cause, fix = f": {NO_TRAINING_ROWS}", "Audit the folder that has that file"
    return caveat(
        "seen_rows",
        "The attacks are scored on rows that the model may have trained on, and so hide "
        f"better than new ones{cause}.",
        f"{fix}; if these rows are new, say so with --all-new.",
    )


def _record_caveats(sample: AuditSample) -> Iterator[Issue]:
    """Yields a caveat if people have too few records for what was asked."""
    records_by_person, records = sample.aggregator.sizes, sample.options.records
    if sample.options.personal and (records_by_person > 1).double().mean() < 0.5:
        yield caveat(
            "too_few_records",
            "Most people have one record here. One rotated record reveals nothing, but a "
            "search needs several.",
            "Give each person's records.",
        )
    if records is None:
        return
    with_enough, people = int((records_by_person >= records).sum()), len(records_by_person)
    if with_enough < MIN_SHARE_WITH_RECORDS * people:
        yield caveat(
            "too_few_records",
            f"Only {with_enough:,} of {people:,} people have {records:,} records, so the table "
            "cannot show what so many leak.",
            "Give more records, or a lower --records.",
        )


def id_caveats(table: Selection) -> Iterator[Issue]:
    """Yields a caveat if many rows have a placeholder for their person's id, or no id."""
    if (ids := table.groups) is None:
        return
    tolerated, placeholders = RARE * len(set(table.group_numbers())), table.placeholder_ids
    if (unclear := ids.isin(placeholders).sum()) > tolerated:
        yield caveat(
            "placeholder_ids",
            f"{unclear:,} rows have '{placeholders[0]}' or the like as their '{ids.name}', and "
            "were taken for one person.",
            "If they lack an id, fill it in. If not, pass --missing ''.",
        )
    if (nameless := ids.isna().sum()) > tolerated:
        yield caveat(
            "missing_ids",
            f"{nameless:,} rows have no '{ids.name}', and each was taken for another person.",
            "Fill those ids in, or leave the rows out.",
        )
