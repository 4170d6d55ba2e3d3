"""A secret rotation for each person: what it keeps, what it hides and what is left."""

import runpy
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from generated import embeddings, loans
from harness import cli
from scipy import stats

import infocensor
from infocensor import InputError
from infocensor.auditing.render import audit_html, audit_text
from infocensor.support.keys import turned

pytestmark = pytest.mark.usefixtures("narrow_attackers")
KEY = "a key that is long enough"


def notes(people=260, each=8, seed=0, *, tight=0.0):
    """`s` shifts the first entry. With `tight`, one class's notes lie nearer to each other."""
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(people), each)
    vectors, s = rng.normal(size=(len(who), 12)), who % 2
    vectors[:, 0] += (0 if tight else 1.2) * (2 * s - 1)
    vectors += tight * s[:, None] * rng.normal(size=(people, 12))[who]
    vectors[:, 1] += 0.5
    names = [f"u{seed}-{person}" for person in rng.permutation(people)[who]]
    return pd.DataFrame({"who": names, "s": s, "e": list(vectors.astype("f4"))})


def units(table):
    vectors = np.stack(table["e"]).astype(float)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def personal(table, **options):
    return infocensor.fit(table, sensitive="s", group="who", personal=True, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from conftest import narrow

    with pytest.MonkeyPatch.context() as patch:
        narrow(patch)
        personal(notes()).save(saved := tmp_path_factory.mktemp("personal") / "model")
    return saved


@pytest.mark.parametrize("width", [2, 3, 7])
def test_one_release_is_uniform_on_the_sphere_whatever_the_input(width):
    keys = [str(number).encode() for number in range(1500)]
    for vector in (np.eye(width)[0], np.eye(width)[-1], np.arange(width) * 1e9, np.zeros(width)):
        released = turned(np.tile(vector, (1500, 1)), keys)
        np.testing.assert_allclose(np.linalg.norm(released, axis=1), 1, atol=1e-6)
        for along in (*np.eye(width), np.ones(width) / width**0.5):
            uniform = stats.beta((width - 1) / 2, (width - 1) / 2, loc=-1, scale=2)
            assert stats.kstest(released @ along, uniform.cdf).pvalue > 1e-3


def test_the_whole_rotation_is_uniform():
    keys = [str(number // 4).encode() for number in range(4 * 1500)]
    rotations = turned(np.tile(np.eye(4), (1500, 1)), keys).reshape(-1, 4, 4)
    np.testing.assert_allclose(rotations @ rotations.mT, [np.eye(4)] * 1500, atol=1e-6)
    theirs = stats.ortho_group.rvs(4, 5000, random_state=0)
    for trait in (
        np.linalg.trace,
        lambda r: np.linalg.trace(r @ r),
        lambda r: np.linalg.det(r).round(),
    ):
        assert stats.ks_2samp(trait(rotations).round(4), trait(theirs).round(4)).pvalue > 1e-3


def test_a_rows_rotation_does_not_depend_on_its_batch():
    vectors = np.random.default_rng(0).normal(size=(400, 9))
    keys = [b"one"] * 300 + [str(number // 3).encode() for number in range(100)]
    alone = [turned(vectors[[row]], [keys[row]])[0] for row in range(400)]
    np.testing.assert_allclose(turned(vectors, keys), alone, atol=1e-7)


def test_with_no_goal_every_cosine_within_a_person_stays_and_none_across(folder):
    model, new = infocensor.load(folder), notes(60, seed=1)
    released, same = model.encode(new, group="who", noise_key=KEY), new["who"].to_numpy(str)
    same, before, after = same[:, None] == same, units(new) @ units(new).T, released @ released.T
    np.testing.assert_allclose(after[same], before[same], atol=1e-5)
    assert abs(np.corrcoef(after[~same], before[~same])[0, 1]) < 0.02
    compared = model.report["compared"]
    assert (compared["personal"]["neighbours"], model.report["strength"]) == (1, 0)
    assert compared["personal"]["attacks"]["s"] < 0.8 < 0.95 < compared["raw"]["attacks"]["s"]


def test_another_person_key_or_model_gives_the_cosines_of_random_directions(folder):
    model, new = infocensor.load(folder), notes(400, 1, seed=1)
    first = model.encode(new, group="who", noise_key=KEY)
    assert (first == model.encode(new, group="who", noise_key=KEY)).all()
    for other in (
        model.encode(new, group=new["who"] + "x", noise_key=KEY),
        model.encode(new, group="who", noise_key=KEY + "x"),
        personal(notes(each=2, seed=2)).encode(new, group="who", noise_key=KEY),
    ):
        cosines = (first * other).sum(1)
        assert stats.kstest(cosines, stats.beta(5.5, 5.5, loc=-1, scale=2).cdf).pvalue > 1e-3


def test_large_ids_stay_distinct_spellings_of_an_id_agree_and_blank_ids_are_refused(folder):
    model, twice = infocensor.load(folder), notes(1, 1).iloc[[0, 0, 0]]
    large = model.encode(twice, group=[2**63 + 1, 2**63 + 2, 5], noise_key=KEY)
    assert (large[0] != large[1]).all()
    assert {
        model.person_key(KEY, one) for one in (5, 5.0, " 5", np.float32(5), torch.tensor(5))
    } == {model.person_key(KEY, "5")}
    for nobody in (None, pd.NA, pd.NaT, np.float32("nan"), " ", object(), {"id": 1}):
        with pytest.raises(InputError):
            model.person_key(KEY, nobody)
    with pytest.raises(InputError, match="damaged"):
        model.encode(twice, group=[5] * 3, noise_key=model.person_key(KEY, 5)[:-1])


def test_a_device_has_a_key_for_its_owner_and_that_model_alone(folder, fitted):
    model, new = infocensor.load(folder), notes(2, seed=1)
    theirs, key = new[:8], model.person_key(KEY, new["who"][0])
    wanted = model.encode(theirs, group="who", noise_key=KEY)
    for group in (None, "who"):
        assert (model.encode(theirs, group=group, noise_key=key) == wanted).all()
    with pytest.raises(InputError, match="a row is another's"):
        model.encode(new, group="who", noise_key=key)
    noisy, rows = infocensor.load(fitted[1]), loans(5)
    with pytest.raises(InputError, match="for another model"):
        noisy.encode(rows, ids="id", noise_key=key)
    backend = noisy.encode(rows, ids="id", group=[17] * 5, noise_key=KEY)
    assert (backend == noisy.encode(rows, ids="id", noise_key=noisy.person_key(KEY, "17"))).all()
    assert (backend != noisy.encode(rows, ids="id", noise_key=KEY)).all()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--group", "who"], "needs your key"),
        (["--group", "who", "--id", "note", "--seed", 1], "takes no seed"),
        (["--noise-key", KEY, "--id", "note"], "Say whose each row is"),
        (["--noise-key", KEY, "--group", "gaps"], "does not say whose it is"),
        (["--noise-key", KEY, "--group", "s"], "never written out"),
    ],
)
def test_a_missing_key_or_person_is_an_error(folder, tmp_path, options, said):
    table = notes(4).assign(note=range(32), gaps=lambda t: t["who"].where(t.index > 0))
    table.to_parquet(tmp_path / "new.parquet")
    result = cli("encode", folder, tmp_path / "new.parquet", "--out", tmp_path / "z.csv", *options)
    assert (result.exit_code, said in result.stderr) == (2, True)
    assert not (tmp_path / "z.csv").exists()


def test_encode_copies_the_person_and_its_output_passes_no_row_by_row_gate(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("INFOCENSOR_NOISE_KEY", KEY)
    table = notes(200, seed=1, tight=1).assign(
        note=range(1600), e=lambda t: t["e"].map(np.ndarray.tolist)
    )
    table.to_csv(tmp_path / "new.csv", index=False)
    encode = ["encode", folder, tmp_path / "new.csv", "--out", tmp_path / "z.parquet"]
    for _ in range(2):
        assert cli(*encode, "--group", "who", "--id", "note").exit_code == 0
    sent = pd.read_parquet(tmp_path / "z.parquet").merge(table[["note", "s"]])
    assert (list(sent)[:3], sent["note"].dtype) == (["note", "who", "z_0"], "int64")
    assert infocensor.audit(sent, "s", drop=["who", "note"], budget=25).exit_code != 0
    assert infocensor.audit(sent, "s", drop="note", group="who", budget=25).exit_code == 1


def test_an_attribute_that_lies_only_in_the_cosines_does_not_pass():
    with pytest.warns(UserWarning, match="EXCEEDS the budget"):
        model = personal(notes(tight=1), budget=20, strength=0)
    found = model.report["audit"]["attributes"]["s"]
    assert "a person's cosines" in found["best_attack"]["name"]
    assert found["pooled"][0]["balanced"]["accuracy"] == pytest.approx(0.5, abs=0.05)


def test_known_texts_undo_part_of_the_rotation_and_an_eraser_lowers_that_leak(folder):
    new = notes(400, seed=1)
    asked = {"model": folder, "group": "who", "budget": 18}
    blind, knowing = (infocensor.audit(new, "s", known=count, **asked) for count in (0, 5))
    assert (blind.exit_code, knowing.exit_code) == (0, 1)
    assert "knows 5 texts of every account" in knowing.summary
    for text in (audit_text(blind), audit_html(blind)):
        assert text.index("PROVED") < text.index("MEASURED, NOT CERTIFIED")
    erased = personal(notes(), known=5, min_neighbours=65).report
    assert erased["strength"] > 0 and 0.65 <= erased["neighbours"] < 0.95
    assert erased["compared"]["personal"]["attacks"]["s"] < knowing.attributes["s"].best_attack.low


def test_a_personal_model_cannot_pass_on_single_record_attacks(folder):
    new = notes(300, seed=1)
    for options in ({}, {"group": "who", "unlinked": True}, {"group": "who", "records": 1}):
        with pytest.raises(InputError, match="the cosines among several"):
            infocensor.audit(new, "s", model=folder, budget=20, **options)
    assert infocensor.audit(new[::8], "s", model=folder, group="who", budget=30).exit_code == 3


def test_a_query_searches_its_own_persons_records(folder):
    new, asked = notes(60, 30, seed=1), {"model": folder, "group": "who"}
    queries = notes(60, 1, seed=1)
    assert infocensor.audit(new, "s", queries=queries[["e"]], **asked).neighbours.queries == 1
    with pytest.raises(InputError, match="has no labelled records"):
        infocensor.audit(new, "s", queries=queries.assign(who="nobody"), **asked)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"personal": True}, "needs each row's person"),
        ({"known": 5, "group": "id"}, "goes with a personal model"),
        ({"personal": True, "group": "id", "method": "geometry"}, "not for a personal index"),
        ({"method": "personal"}, "not for a fit with no target"),
        ({"personal": True, "group": "id", "target": "topic"}, "no --target"),
    ],
)
def test_options_that_do_not_go_with_it_are_refused(options, said):
    with pytest.raises(InputError, match=said):
        infocensor.fit(embeddings(300), sensitive="s", features="e", **options)


def test_with_no_labels_a_few_notes_give_a_model_that_says_it_is_not_measured(tmp_path):
    (table := notes(2).drop(columns="s")).to_parquet(file := tmp_path / "notes.parquet")
    fit = ["fit", file, "--group", "who", "--out", tmp_path / "model"]
    for options, said in (
        (["--personal", "--budget", 5], "goes with --sensitive"),
        ([], "Name at"),
    ):
        assert said in cli(*fit, *options).stderr
    result = cli(*fit, "--personal")
    assert (result.exit_code, "NOT MEASURED" in result.stderr) == (0, True)
    released = infocensor.load(tmp_path / "model").encode(table[:8], group="who", noise_key=KEY)
    np.testing.assert_allclose(
        released @ released.T, units(table[:8]) @ units(table[:8]).T, atol=1e-5
    )
    assert "There is nothing to attack" in cli("audit", file).stderr


def test_the_exported_client_rotates_as_encode_does(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    infocensor.export_model(model := infocensor.load(folder), tmp_path / "out")
    client, new = runpy.run_path(str(tmp_path / "out/client.py")), notes(9, seed=1)
    np.testing.assert_allclose(
        client["encode"](new, key=KEY, group=new["who"]),
        model.encode(new, group="who", noise_key=KEY),
        atol=1e-6,
    )
    for options, said in (
        ({"key": KEY}, "whose each row is"),
        ({"group": new["who"]}, "needs a key"),
        ({"key": KEY, "group": "who"}, "as a list"),
        ({"key": KEY, "group": [pd.NA] * 72}, "does not say whose"),
    ):
        with pytest.raises(ValueError, match=said):
            client["encode"](new, **options)
    assert [output.name for output in client["SESSION"].get_outputs()] == ["unturned"]
    assert "**PROVED" in (tmp_path / "out/MODEL_CARD.md").read_text()
