"""Person-level attacks, exposure (TPR − FPR at 1% FPR), and people who are not declared."""

import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from generated import health_table, labels, table_model
from harness import cli, small_project
from scipy.stats import binom, norm

import infocensor
from infocensor import InputError
from infocensor.attacks.attacker import Case, Logits
from infocensor.attacks.classical import run_attackers
from infocensor.auditing.render import audit_text
from infocensor.data.dataset import AttackRows
from infocensor.data.likeness import duplicate_clusters
from infocensor.data.splits import SplitConfig, draw_splits
from infocensor.evaluation.aggregation import PersonAggregator
from infocensor.evaluation.exposure import exposures
from infocensor.evaluation.scoring import Scorer
from infocensor.fitting.fit_report import FitReport
from infocensor.jobs.base import run_job
from infocensor.leakage.certificate import exposure_bound
from infocensor.models.release import ClassRelease, GaussianRelease, Release
from infocensor.pipelines.plan import project_plan
from infocensor.project.folder import Project
from infocensor.report.outputs import report_files
from infocensor.stages import preprocess
from infocensor.tables.people import person_column
from infocensor.tables.selection import load_selection

pytestmark = pytest.mark.usefixtures("narrow_attackers")


def crowd(people=300, sizes=12, width=3, seed=0):
    """Pure noise, each row's person, and each row's class, which is the person's."""
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(people), sizes)
    return rng.normal(size=(len(who), width)), who, rng.permutation(people)[who] % 2


def frame(z, who, s):
    return pd.DataFrame(z.round(5)).add_prefix("x").assign(who=who, s=s)


def judged(z, who, s, **options):
    return infocensor.audit(z, {"s": s}, group=who, **{"budget": 12} | options).attributes["s"]


def test_records_that_each_leak_little_reveal_the_attribute_together():
    z, who, s = crowd(sizes=60)
    z[:, 0] += 0.25 * s
    found = judged(z, who, s)
    assert (found.verdict, found.people.records, found.people.count) == ("leaks", 60, 300)
    assert [step.records for step in found.pooled] == [1, 4, 16, 60]
    assert found.pooled[-1].attack == found.best_attack
    for step in found.pooled:
        assert step.attack.accuracy == pytest.approx(norm.cdf(step.records**0.5 / 8), abs=0.06)
    assert judged(z, who, s, unlinked=True).verdict == "no_leak_found"
    four = judged(z, who, s, records=4, budget=25)
    assert (four.verdict, four.people.records) == ("no_leak_found", 4)


def in_turn(z, who, s):
    """Each person's records are the same set, but one class sends them in order."""
    ordered = z[np.lexsort((z[:, 0], who))]
    return np.where(s[:, None], ordered, z)


def alike(z, who, s):
    """Every record is standard normal, but those of one class lie near their person's others."""
    own = np.random.default_rng(1).normal(size=(who.max() + 1, z.shape[1]))[who]
    return np.where(s[:, None], 0.8 * own + 0.6 * z, z)


def one_slip(z, who, s):
    first = np.diff(who, prepend=-1) > 0
    return z + 9 * (first * s)[:, None] * np.eye(z.shape[1])[1]


@pytest.mark.parametrize("leak", [in_turn, alike, one_slip])
def test_what_only_several_records_show(leak):
    z, who, s = crowd(sizes=24)
    found = judged(leak(z, who, s), who, s)
    assert (found.verdict, found.best_attack.accuracy > 0.85) == ("leaks", True)
    assert found.pooled[0].attack.accuracy < 0.57


def test_the_number_of_records_leaks_unless_the_adversary_holds_as_many_of_everyone():
    z, who, _ = crowd(600, sizes=np.tile([3, 9], 300))
    found = judged(z, who, who % 2)
    assert (found.verdict, found.majority, found.best_attack.accuracy) == ("leaks", 0.5, 1)
    assert judged(z, who, who % 2, records=3).verdict == "no_leak_found"


def test_a_label_on_one_row_stands_for_all_of_its_persons():
    z, who, s = crowd(sizes=30)
    once = pd.Series(s).where(np.diff(who, prepend=-1) > 0)
    once[1:600:30] = 1 - s[1:600:30]
    audit = infocensor.audit(z + 0.25 * s[:, None], {"s": once}, group=who, budget=12)
    assert (audit.rows, audit.exit_code) == (9000, 1)
    assert "8,680 rows have no label" in audit.warnings[0]


def test_an_attribute_that_varies_is_inferred_from_the_persons_other_records():
    z, who, _ = crowd(sizes=12)
    s = np.random.default_rng(2).integers(2, size=len(who))
    z = 0.3 * z + s[:, None] + 30 * np.random.default_rng(3).normal(size=(300, 1))[who]
    z = z[:, :1]
    audit = infocensor.audit(z, {"s": s}, group=who, budget=12)
    assert (audit.exit_code, audit.attributes["s"].best_attack.accuracy > 0.85) == (1, True)
    assert "The class varies within 300 of them" in audit_text(audit)
    assert judged(z, who, s, unlinked=True).verdict == "no_leak_found"


def test_a_few_people_who_send_most_records_still_fail_the_gate():
    z, who, s = crowd(1000, sizes=np.where(np.arange(1000) % 20, 1, 80))
    sent, asked = z + 5 * (s * (who % 20 == 0))[:, None], {"budget": 12, "metric": "accuracy"}
    found = (audit := infocensor.audit(sent, {"s": s}, group=who, **asked)).attributes["s"]
    assert f"counting records reaches {found.gates[-1].by_record.accuracy:.1%}" in audit.summary
    assert found.best_attack.high < found.limit
    assert (found.verdict, found.gates[-1].by_record.accuracy > 0.8) == ("leaks", True)


@pytest.mark.parametrize(
    ("people", "change", "options", "cause"),
    [
        (400, {}, {"records": 50}, "Only 0 of 400 people have 50 records"),
        (400, {"who": lambda t: t["who"].where(t["who"] > 40)}, {}, "164 rows have no 'who'"),
        (400, {"s": lambda t: t["s"].where(t["who"] > 0, 2)}, {}, "none of the class '2'"),
    ],
)
def test_what_the_table_cannot_show_of_a_person_gets_no_pass(people, change, options, cause):
    table = frame(*crowd(people, sizes=4)).assign(**change)
    audit = infocensor.audit(table, "s", group="who", budget=25, metric="accuracy", **options)
    assert (audit.exit_code, cause in " ".join(audit.warnings)) == (3, True)
    assert ("no result" in audit.summary) == ("class" in cause)


def test_few_people_do_not_pass_on_the_strength_of_their_many_rows():
    assert judged(*crowd(40, sizes=200), budget=6).verdict == "inconclusive"


@pytest.mark.parametrize(
    "options",
    [{"records": 2}, {"unlinked": True}, {"group": "who", "records": 2, "unlinked": True}],
)
def test_records_and_unlinked_need_people_to_link(options):
    with pytest.raises(InputError, match="goes with --group"):
        infocensor.audit(frame(*crowd(30)), "s", **options)


UNEQUAL = np.ceil(np.random.default_rng(0).lognormal(0.5, 1.1, 3000)).astype(int)


@pytest.mark.parametrize("sizes", [3, UNEQUAL], ids=["equal", "unequal"])
def test_harmless_people_pass_a_budget_of_6_nine_times_in_ten(sizes):
    verdicts = [judged(*crowd(3000, sizes, seed=seed), budget=6).verdict for seed in range(20)]
    assert verdicts.count("no_leak_found") >= 18


def server(who, s, records=None):
    """Returns an adversary that is tested on half of the people, and has the others' labels."""
    parts = np.digitize(who, np.quantile(who, [0.2, 0.5]))
    rows = AttackRows(*(torch.from_numpy(np.flatnonzero(parts == part)) for part in range(3)))
    every = torch.arange(len(who))
    return PersonAggregator(Scorer(labels(s), rows, who, 0.8), records, 0, every)


@pytest.mark.parametrize("records", [None, 1000])
def test_the_majority_class_baseline_gains_nothing_from_unequal_record_counts(records):
    _, who, s = crowd(600, UNEQUAL[:600] ** 2)
    linking = server(who, s, records)
    usual = linking.scorer.mix.log().float()
    blind = Logits(*(usual.expand(len(rows), 2) for rows in linking.by_row.rows[1:]))
    attack = linking.scorer.headline({"blind": blind})
    assert attack.accuracy == pytest.approx(linking.majority)
    assert attack.high < linking.majority + 0.06


def unequal_people(rng, people=150):
    """A third have one record and the others four, and the first class is the rarer."""
    s = (rng.random(people) < 0.6).astype(int)
    who = np.repeat(np.arange(people), np.where(rng.random(people) < 1 / 3, 1, 4))
    return who, s[who]


def best_on_counts(size, priors):
    hits = np.arange(size + 1)
    return np.maximum(
        *(p * binom.pmf(hits, size, q) for p, q in zip(priors, (0.3, 0.6), strict=True))
    ).sum()


def best_on_gaussians(size, priors):
    gap = 0.6 * size**0.5
    edge = gap / 2 + np.log(priors[0] / priors[1]) / gap
    return priors[0] * norm.cdf(edge) + priors[1] * norm.cdf(gap - edge)


@pytest.mark.parametrize("best", [best_on_counts, best_on_gaussians])
def test_the_bounds_on_a_person_fail_no_more_often_than_they_say(best):
    priors = {"accuracy": (0.4, 0.6), "balanced": (0.5, 0.5)}
    truth = np.array([(best(1, p) + 2 * best(4, p)) / 3 for p in priors.values()])
    bounds = []
    for seed in range(1000):
        who, s = unequal_people(rng := np.random.default_rng(seed))
        sent = GaussianRelease(torch.tensor(0.6 * s[:, None]), torch.ones(len(s), 1))
        if best is best_on_counts:
            sent = ClassRelease(torch.eye(2)[(rng.random(len(s)) < 0.3 + 0.3 * s).astype(int)])
        asked = {"confidence": 0.8, "draws": 1500, "seed": seed}
        certify = server(who, s, 4).certify
        every = torch.arange(len(s))
        bounds.append([certify(sent, every, metric=m, **asked).upper_bound for m in priors])
    assert ((np.array(bounds) < truth).mean(0) <= 0.2).all()
    assert (np.mean(bounds, 0) < truth + 0.16).all()


def test_exposure_keeps_to_its_interval_and_its_bound():
    """A tenth of one class is revealed, so the TPR exceeds the FPR of 1% by about a tenth."""
    tables, above, under_bound = 1000, 0, 0
    for seed in range(tables):
        rng = np.random.default_rng(seed)
        s = rng.integers(2, size=2000)
        sent = ClassRelease(torch.eye(2)[s * (rng.random(2000) < 0.1)])
        scorer = server(np.arange(2000), s).scorer
        logits = Logits(*(sent.mean[rows] for rows in scorer.rows[1:]))
        above += exposures(scorer, {"a": logits})[1].high < 0.099
        bound = sent.certify(scorer.labels, scorer.rows.test, metric="balanced", confidence=0.8)
        under_bound += exposure_bound(bound.upper_bound, 2) < 0.1
    assert max(above, under_bound) <= 0.2 * tables


def noisy_model(table, noise):
    """It sends x0, in the model's units, under that much noise."""
    model = table_model(table[["x0"]], dim=1)
    censor = infocensor.Censor(torch.nn.Identity(), 1, 1).eval().requires_grad_(False)
    for layer, weight, bias in ((censor.mean, 1, 0), (censor.log_variance, 0, 2 * np.log(noise))):
        layer.weight.fill_(weight)
        layer.bias.fill_(bias)
    return replace(model, censor=censor)


def test_a_certificate_for_one_record_never_passes_a_person():
    z, who, s = crowd(400, sizes=12, width=1)
    table = frame(0.1 * z + s[:, None], who, s)
    asked = {"model": noisy_model(table, 3.5), "group": "who", "budget": 20}
    found = infocensor.audit(table, "s", **asked).attributes["s"]
    assert found.pooled[0].certified < found.limit < found.best_attack.low < found.certified
    assert found.verdict == "leaks"
    two = infocensor.audit(table, "s", records=2, certified=True, **asked | {"budget": 28})
    assert (two.attributes["s"].verdict, two.attributes["s"].certified_rows) == ("certified", 400)
    assert "one release of each of 2 records of a new person" in audit_text(two)
    assert "further records" in two.assumptions[-1]


def test_a_vacuous_bound_on_a_person_leaves_the_verdict_to_the_attacks():
    table = frame(*crowd(300, sizes=10, width=1))
    audit = infocensor.audit(table, "s", model=noisy_model(table, 0.2), group="who", budget=20)
    assert (audit.attributes["s"].verdict, audit.attributes["s"].vacuous) == ("no_leak_found", True)
    assert "so this verdict is by attack" in audit_text(audit)


def test_equal_records_of_a_person_show_through_keyed_noise():
    z, who, s = crowd(300, sizes=3, width=1)
    table = frame(np.where(s[:, None], z[3 * who], z), who, s)
    found = infocensor.audit(table, "s", model=noisy_model(table, 100), group="who").attributes["s"]
    assert (found.best_attack.accuracy, found.vacuous) == (1, True)
    assert found.pooled[0].certified < 0.65


def test_a_high_tpr_at_low_fpr_fails_a_gate_that_the_average_accuracy_passes():
    z, _, s = crowd(6000, sizes=1, width=1)
    table = frame(0.01 * z + s[:, None] * (np.arange(6000)[:, None] % 6 == 0), 0, s)[["x0", "s"]]
    asked = {"model": noisy_model(table, 0.3), "budget": 12}
    audit = infocensor.audit(table, "s", **asked)
    found = audit.attributes["s"]
    assert [gate.verdict for gate in found.gates] == ["certified", "certified", "leaks"]
    assert (audit.exit_code, found.exposure[1].wrongly_picked < 0.03) == (1, True)
    assert found.exposure[1].found == pytest.approx(1 / 6, abs=0.04)
    assert found.exposure[1].high < found.certified_exposure + 0.03
    assert f"{found.certified_exposure:.1%} exposure (TPR − FPR) of one class" in audit_text(audit)


def test_only_exposure_with_certified_asks_for_a_bound_on_it():
    table = frame(*crowd(1500, sizes=1, width=1))[["x0", "s"]]
    asked = {"model": noisy_model(table, 50), "certified": True}
    verdicts = [
        infocensor.audit(table, "s", **asked, **more).attributes["s"].verdict
        for more in ({"budget": 6}, *({"budget": b, "metric": "exposure"} for b in (5, 12)))
    ]
    assert verdicts == ["certified", "inconclusive", "certified"]


def test_a_class_too_small_to_measure_its_exposure_is_inconclusive():
    z, _, _ = crowd(3000, sizes=1)
    asked = {"sensitive": {"s": np.arange(3000) < 30}, "budget": 10, "metric": "exposure"}
    assert infocensor.audit(z, **asked).exit_code == 3


@pytest.mark.parametrize("trait", ["length", "sum", "half precision"])
def test_a_rows_own_statistics_are_attacked(trait):
    z, _, s = crowd(600, sizes=1, width=96)
    z = (z + np.arange(96) / 30) * np.linspace(0.2, 3, 96)
    sent = {
        "length": z / np.linalg.norm(z, axis=1, keepdims=True) * (1 + 0.001 * s[:, None]),
        "sum": z - z.mean(1, keepdims=True) + 1e-3 * s[:, None] * np.sign(z[:, :1]),
        "half precision": np.where(s[:, None], z.astype("f2"), z),
    }[trait]
    assert infocensor.audit(sent, {"s": s}).attributes["s"].best_attack.accuracy > 0.95


def test_the_kernel_attacker_finds_a_leak_that_is_neither_linear_nor_quadratic():
    z, who, _ = crowd(3000, sizes=1, width=2)
    scorer = server(who, np.sin(3 * (z[:, 0] + z[:, 1])) > 0).scorer
    case = Case(Release(torch.tensor(z).float()), scorer.labels, scorer.rows, 0)
    found = run_attackers(case, ["kernel", "quadratic"])
    kernel, quadratic = (scorer.result(*pair)["accuracy"] for pair in found.items())
    assert quadratic < 0.6 < 0.85 < kernel


def repeated(people, each, jitter, width=4):
    z, who, s = crowd(people, each, width)
    return z[each * who] + jitter * z, who, s


@pytest.mark.parametrize("jitter", [0, 1e-3, 0.03])
def test_a_few_people_with_many_alike_rows_get_no_certificate(jitter):
    z, who, s = repeated(40, 25, jitter)
    table = frame(z, who, s).drop(columns="who")
    model = replace(table_model(table.drop(columns="s"), dim=1), training_rows=torch.arange(9))
    model.censor.log_variance.bias.data.fill_(8)
    audit = infocensor.audit(table, "s", model=model, budget=20)
    assert (audit.exit_code, audit.attributes["s"].certified) == (3, None)
    assert "fall into 40 sets" in audit.warnings[0]
    if jitter == 1e-3:
        for reading, rows in (("people", 1000), ("copies", 40)):
            settled = infocensor.audit(table, "s", model=model, equal_rows=reading)
            assert settled.attributes["s"].certified_rows == rows


def test_near_copies_get_the_verdicts_of_exact_ones():
    for reading, status in ((None, 3), ("copies", 0)):
        for jitter in (0, 1e-7):
            z, _, s = repeated(400, 3, jitter, width=16)
            assert infocensor.audit(z, {"s": s}, budget=20, equal_rows=reading).exit_code == status


def test_a_few_copies_that_change_no_verdict_give_no_warning():
    z, _, s = crowd(1500, sizes=1)
    again = np.r_[np.arange(1500), np.arange(40)]
    audit = infocensor.audit(z[again], {"s": s[again]}, budget=12)
    assert (audit.exit_code, audit.warnings) == (0, ())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kind", ["line", "plane", "counts", "skewed", "topics", "health", "blobs", "hot"]
)
def test_similarity_that_chance_explains_is_not_taken_for_repeated_people(kind, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(1500, 3))
    inputs = {
        "line": z[:, :1] * [1, 2, 3],
        "plane": np.c_[z[:, :2], z[:, 0] ** 2],
        "counts": rng.poisson(0.7, (1500, 6)),
        "skewed": np.c_[rng.integers(4, size=(1500, 3)), np.exp(3 * z[:, 0]).round()],
        "topics": 0.02 * z + rng.normal(size=(30, 3))[np.arange(1500) % 30],
        "health": health_table(1470, seed).filter(like="pcg").round().to_numpy(),
        "hot": np.eye(5)[rng.integers(5, size=(1500, 4))].reshape(1500, -1),
        "blobs": 0.01 * z + (z[:, :1] > 0),
    }[kind]
    # The attribute follows the inputs wherever it may, which is the harder case.
    s = rng.random(1500) < 0.05 if kind == "topics" else inputs[:, 0] > np.median(inputs[:, 0])
    assert duplicate_clusters(torch.tensor(inputs).float(), pd.DataFrame({"s": s})) is None


@pytest.mark.parametrize("form", ["frame", "csv", "model", "frame and model", "slips"])
def test_a_column_left_out_that_looks_like_a_persons_id(form, tmp_path):
    table = frame(*crowd(200, sizes=6, width=1)).assign(who=lambda t: "p" + t["who"].astype(str))
    table.assign(town=table.index % 30).to_csv(file := tmp_path / "z.csv", index=False)
    data, asked = {
        "frame": (table, {"drop": "who"}),
        "csv": (file, {"drop": ["town", "who"]}),
        "model": (file, {"model": noisy_model(table, 50)}),
        "frame and model": (table, {"model": noisy_model(table, 50)}),
        "slips": (table.assign(s=table["s"] ^ (table.index % 23 == 0)), {"drop": "who"}),
    }[form]
    audit = infocensor.audit(data, "s", budget=15, **asked)
    assert (audit.exit_code, audit.attributes["s"].certified) == (3, None)
    assert "pass --group 'who'" in audit.warnings[0]
    assert infocensor.audit(data, "s", budget=15, equal_rows="people", **asked).exit_code == 0


@pytest.mark.parametrize(
    ("columns", "options", "found"),
    [
        ({"user_id": lambda t: t["who"]}, {"drop": "who"}, "user_id"),
        ({"who": lambda t: "p" + t["who"].astype(str)}, {}, "who"),
        (
            {"who": lambda t: 1001 + t["who"], "s": lambda t: t["who"] > 1100},
            {"drop": "who"},
            "who",
        ),
        ({"author": lambda t: t["who"], "s": lambda t: t.index % 2}, {"drop": "author"}, "author"),
        ({"author": lambda t: t["who"] // 3}, {"group": "who", "drop": "author"}, "author"),
        ({"town": lambda t: t["who"] // 3}, {"group": "who", "drop": "town"}, None),
        ({"who": lambda t: t["who"] % 40, "s": lambda t: t["who"] < 20}, {}, None),
        (
            {
                "who": lambda t: [f"{1800 + n}-01-31" for n in t["who"]],
                "s": lambda t: t["who"] < "19",
            },
            {"drop": "who"},
            None,
        ),
    ],
)
def test_which_columns_pass_for_a_persons_id(columns, options, found):
    table, unset = frame(*crowd(300, sizes=3)).assign(**columns), {"group": None, "drop": ()}
    if found not in ("who", None) and "group" not in options:
        table = table.assign(who=table.index)
    chosen = load_selection(table, "s", target=None, bins=None, decimal=None, **unset | options)
    column = person_column(chosen.other_columns(), chosen, "s")
    assert (column and column.names[0]) == found


def test_an_attacker_that_won_validation_by_luck_yields_to_a_significantly_better_one():
    _, who, s = crowd(200, sizes=1)
    scorer = server(who, s).scorer
    stop, score = (5 * torch.eye(2)[scorer.labels.codes[rows]] for rows in scorer.rows[1:])
    tried = {"lucky": Logits(stop, torch.randn_like(score)), "good": Logits(0 * stop, score)}
    for metric in ("accuracy", "balanced", "exposure"):
        assert scorer.headline(tried, metric).name == "good"
    near = {"lucky": Logits(stop, torch.cat([-score[:3], score[3:]])), "good": tried["good"]}
    assert scorer.headline(near).name == "lucky"


def test_the_continuous_value_that_an_attribute_was_binned_from_is_no_id():
    table = frame(*crowd(1200, sizes=1)).assign(years=lambda t: 18 + t["who"] % 60)
    table["s"] = table["years"] > 47
    assert infocensor.audit(table, "s", drop=["who", "years"], budget=15).exit_code == 0


def test_every_part_of_a_split_of_few_people_holds_each_class():
    who = np.repeat(np.arange(24), 5)
    s = pd.DataFrame({"s": who < 10})
    for seed in range(50):
        roles = pd.DataFrame(draw_splits(who, SplitConfig(seed=seed), s))
        for _, role in roles.items():
            assert (s["s"].groupby(role).nunique() == 2).all()
            assert (role.groupby(who).nunique() == 1).all()
    alone = (
        draw_splits(np.arange(120), SplitConfig(), s),
        draw_splits(np.arange(120), SplitConfig()),
    )
    assert pd.DataFrame(alone[0]).equals(pd.DataFrame(alone[1]))


def senders(people=300):
    """The task's label, which the release must keep, leans a little towards the attribute."""
    z, who, s = crowd(people, sizes=16, width=2)
    y = np.random.default_rng(5).random(len(s)) < 0.35 + 0.3 * s
    return frame(np.c_[z[:, 0] + 6 * y, z[:, 1]], who, s).assign(y=y)


def test_fit_follows_the_person_and_every_output_opens_with_its_failure(tmp_path):
    senders().to_csv(file := tmp_path / "sent.csv", index=False)
    fit = ["fit", file, "--target", "y", "--sensitive", "s", "--group", "who", "--budget", 25]
    fit += ["--method", "prediction", "--epochs", 4, "--verbose", "--out"]
    result = cli(*fit, folder := tmp_path / "model")
    stored = json.loads((folder / "report.json").read_text())
    report = FitReport.read(stored)
    found, sentence = report.audit.attributes["s"], report.audit.summary
    assert (result.exit_code, report.chosen.leak > 0.75) == (1, True)
    assert found.pooled[0].certified < found.limit
    assert report.compared["prediction"].attacks["s"] == found.best_attack.accuracy
    for fact in ("from 16 records", f"{found.best_attack.accuracy:.1%} of people", "by 'who'"):
        assert fact in sentence
    assert cli("export", folder, "--out", tmp_path / "out", "--accept-leak").exit_code == 0
    card, page = (tmp_path / "out/MODEL_CARD.md").read_text(), (folder / "audit.html").read_text()
    assert result.stdout.startswith("FAIL: the fit missed its goal.")
    assert next(iter(stored.values())) == next(iter(stored["audit"].values())) == sentence
    assert card.startswith("# Model card\n\n**FAIL:** the fit missed its goal.")
    assert "The fit missed its goal." in page.split("<table")[0]
    for text in (result.stdout, card, page):
        assert all(f"{step.attack.accuracy:.1%}" in text for step in found.pooled)
        assert all(f"{exposure.found:.1%}" in text for exposure in found.exposure)


def piped(tmp_path, table, **keys):
    table.to_csv(tmp_path / "sent.csv", index=False)
    changes = {
        "preprocess.sent": {"kind": "table", "target": "y", "sensitive": {"s": "s"}} | keys,
        "train.sent": {"network": {"kind": "mlp"}, "auxiliary": {"epochs": 1}},
        "run.datasets": {"sent": "../sent.csv"},
        "run.tasks": ["sent_s"],
        "run.splits": ["train"],
        "run.methods": [],
        "run.baselines": ["prediction"],
        "baselines.prediction.schedule": {"epochs": 4},
        "attack.grid": {"lr": [0.001], "dropout": [0.0], "weight_decay": [0.0]},
        "attack.schedule.epochs": 1,
        "attack.classical": ["lookup"],
    }
    project = Project(small_project(tmp_path / "project", changes))
    preprocess.run(project, "sent")
    plan = project_plan(project)
    files = report_files(plan.ledger({k: run_job(j, project.store) for k, j in plan.jobs.items()}))
    return pd.read_csv(io.BytesIO(files["summary.csv"])).iloc[0], files["table4.md"].decode()


def test_the_pipeline_reports_person_level_metrics_beside_the_papers(tmp_path):
    row, table = piped(tmp_path, senders(), group="who")
    assert row["attack"] < 0.72 < 0.78 < row["pooled"] <= row["certified_pooled"]
    assert (row["pooled_records"], row["pooled_majority"], row["exposure"] > 0.1) == (16, 0.5, True)
    assert "Attack on a person" in table
    assert f"{100 * row['pooled']:.1f}" in table


def test_the_pipeline_gives_no_headline_where_a_part_lacks_a_class(tmp_path):
    row, table = piped(tmp_path, senders(24).assign(s=lambda t: t["who"] < 2), group="who")
    assert row[["attack", "chosen", "pooled", "exposure"]].isna().all()
    assert "There is no headline attack" in table


@pytest.mark.parametrize("sign", ["column", "rows"])
def test_the_pipeline_certifies_no_undeclared_people(tmp_path, sign):
    table, keys = senders(40), {"drop": ["who"]}
    if sign == "rows":
        table, keys = frame(*repeated(40, 16, 1e-3)).assign(y=table["y"]).drop(columns="who"), {}
    row, text = piped(tmp_path, table, **keys)
    assert (np.isnan(row["certified"]), "`group`" in row["undeclared"]) == (True, True)
    assert "There is no certificate" in text
