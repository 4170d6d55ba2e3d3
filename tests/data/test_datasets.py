import hashlib
import io
import json
import shutil
import tarfile
import zipfile

import pandas as pd
import pytest
import torch
from generated import (
    author_xml,
    health_table,
    jpeg,
    loans,
    tweet_table,
    word,
    write_faces,
    write_pan,
)
from PIL import Image

from infocensor import InputError
from infocensor.data import images
from infocensor.data.datasets import (
    DeclaredImages,
    DeclaredTable,
    DeclaredText,
    Health,
    Twitter,
    UtkFace,
)
from infocensor.data.preprocess import preprocess
from infocensor.data.sources import WheelMember, fetch_member
from infocensor.data.storage import read_dataset
from infocensor.data.tokens import tokenize_tweet

TWITTER = Twitter(min_tweets=30, max_unusable=0.4)


@pytest.fixture
def process(tmp_path):
    def run(recipe, source):
        destination = tmp_path / "out" / "data.parquet"
        return preprocess(recipe, source, destination), read_dataset(destination)

    return run


def test_health_keeps_one_year_and_nothing_that_restates_a_label(tmp_path, process):
    health_table().to_csv(tmp_path / "health.csv", index=False)
    record, data = process(Health(), tmp_path / "health.csv")
    assert record.inputs.table.features() == [f"pcg{index}" for index in range(5)]
    beside = json.loads((tmp_path / "out" / "data.json").read_text())
    assert (beside["rows"], beside["published"]) == (600, False)
    assert beside["classes"] == {"charlson": 2, "age": 9, "gender": 2}
    assert beside["dropped"] == {"other_year": 10, "missing_gender": 10, "missing_age": 10}
    training = data.inputs[data.rows("train")]
    assert (training.amin(0).tolist(), training.amax(0).tolist()) == ([0] * 5, [1] * 5)
    assert data.inputs.min() < 0 or data.inputs.max() > 1, "scaling must not see the test rows"
    assert data.sensitive["gender"].codes.tolist() == health_table()["sexMALE"][:600].tolist()


def test_health_with_a_missing_column_or_cut_short_writes_nothing(tmp_path, process):
    health_table().drop(columns="sexMALE").to_csv(tmp_path / "health.csv", index=False)
    with pytest.raises(InputError, match=r"health\.csv has no column 'sexMALE'"):
        process(Health(), tmp_path / "health.csv")
    health_table().to_csv(tmp_path / "health.csv.zip", index=False)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "health.csv.zip").read_bytes()[:5000])
    with pytest.raises(InputError, match="cut short"):
        process(Health(), tmp_path / "cut.zip")
    assert not (tmp_path / "out").exists()


def test_a_download_is_checked_against_its_hash(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "carrier-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carrier/table.zip", b"content")
        wheel.writestr(
            "carrier-1.0.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: carrier\nVersion: 1.0\nRequires-Python: <3\n",
        )
        wheel.writestr("carrier-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    member = WheelMember(
        "carrier==1.0", "carrier/table.zip", hashlib.sha256(b"content").hexdigest()
    )
    cache = tmp_path / "cache"
    with pytest.raises(InputError, match="truncated or altered"):
        fetch_member(member._replace(sha256="0"), cache, hint="the cure")
    with pytest.raises(InputError, match=r"could not download.*`the cure`"):
        fetch_member(member._replace(requirement="carrier==2.0"), cache, hint="the cure")
    assert not cache.exists()
    cache.mkdir()
    (cache / "table.zip").write_bytes(b"cont")
    assert fetch_member(member, cache, hint="").read_bytes() == b"content"


def test_faces_are_labelled_by_name_and_the_rest_is_counted(tmp_path, process):
    folder = write_faces(tmp_path / "UTKFace")
    first = folder / "5_0_0_20170101000.jpg.chip.jpg"
    extras = {
        "39_1_20170116174525125.jpg.chip.jpg": jpeg((0, 0, 0), 900),
        "30_0_4_2017.jpg": jpeg((0, 0, 0), 901),
        "30_0_0_2018.jpg": jpeg((90, 0, 0), 902, mode="L"),
        "30_0_0_2019.jpg": jpeg((0, 0, 0), 903, side=64)[:900],
        "99_1_1_2020.jpg": first.read_bytes(),
        "._5_0_0_2021.jpg": b"",
        "Thumbs.db": b"",
        f"copy/{first.name}": first.read_bytes(),
    }
    (folder / "copy").mkdir()
    for name, content in extras.items():
        (folder / name).write_bytes(content)
    record, data = process(UtkFace(), folder)
    assert record.dropped == {
        "malformed_name": 1,
        "other_race": 1,
        "repeated_file": 1,
        "repeated_image": 1,
        "stray_file": 2,
        "unreadable_image": 1,
    }
    assert data.inputs.shape == (121, 50, 50, 3)
    assert data.target.classes == ("0-9", "20-29", "30-39", "90+")
    row = data.row_ids.tolist().index("95_1_1_20170101011.jpg.chip.jpg")
    named = [
        labels.classes[labels.codes[row]] for labels in (data.target, *data.sensitive.values())
    ]
    assert named == ["90+", "female", "black"]
    assert data.inputs[row].float().mean((0, 1)).tolist() == pytest.approx([210, 170, 80], abs=4)
    assert process(UtkFace(keep_repeats=True), folder)[0].rows == 122
    with pytest.raises(InputError, match=r"2 of 125 images are unusable.*limit of 1%"):
        process(UtkFace(max_unusable=0.01), folder)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_gives_what_its_folder_gives(tmp_path, process, kind):
    folder = write_faces(tmp_path / "faces" / "UTKFace", 30)
    archive = tmp_path / shutil.make_archive(tmp_path / "faces", kind, folder.parent)
    assert torch.equal(process(UtkFace(), archive)[1].inputs, process(UtkFace(), folder)[1].inputs)
    archive.write_bytes(archive.read_bytes()[:-3000])
    with pytest.raises(InputError, match="cut short"):
        process(UtkFace(), archive)


@pytest.mark.parametrize(
    "name", ["../5_0_0_1.jpg", "/tmp/5_0_0_1.jpg", "a\\..\\..\\b.jpg", "C:\\b.jpg"]
)
def test_archive_paths_that_escape_are_refused(tmp_path, process, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), b"")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    for source in ("a.zip", "a.tar.gz"):
        with pytest.raises(InputError, match="points outside"):
            process(UtkFace(), tmp_path / source)


def test_an_oversized_image_is_refused(tmp_path, process):
    folder = write_faces(tmp_path / "faces", 30)
    Image.new("1", (6000, 6000)).save(folder / "5_0_0_1.png")
    with pytest.raises(InputError, match=r"5_0_0_1\.png' has more than 25,000,000 pixels"):
        process(UtkFace(), folder)


@pytest.mark.parametrize(
    ("tweet", "tokens"),
    [
        (
            'Read<a href="x" class="twitter-timeline-link"><span>http://</span>x.org</a>now',
            "read <link> now",
        ),
        ('<a class="twitter-atreply"><s>@</s><b>someone</b></a> Hi :-)', "<mention> hi :-)"),
        ('<a class="twitter-hashtag"><s>#</s>tag</a> R&amp;D', "<hashtag> r & d"),
        ("@someone see https://example.org/a#b #tag 😀 <3", "<mention> see <link> <hashtag> <3"),
        ('Ha<img class="Emoji" src="x.png" alt="', "ha"),
        ("odd <![ markup", "odd < ! [ markup"),
    ],
)
def test_tweets_become_tokens(tweet, tokens):
    assert tokenize_tweet(tweet) == tokens.split()


def test_pan_is_filtered_and_the_rest_is_counted(tmp_path, process):
    folder = write_pan(tmp_path / "pan")
    document = folder / "author0.xml"
    repeat = document.read_text().split("<documents>")[1].splitlines()[0]
    extra = repeat + '<document id="a"><![CDATA[]]></document><document id="b">too short</document>'
    document.write_text(document.read_text().replace("</documents>", extra + "</documents>"))
    (folder / "broken.xml").write_text("<author><documents>")
    for name in ("stranger", "quiet"):
        (folder / f"{name}.xml").write_text(author_xml(["word " * 25] * 3))
    with (folder / "truth.txt").open("a") as truth:
        truth.write("quiet:::MALE:::18-24\r\n\n")
    (folder / ".DS_Store").write_bytes(b"\0")
    record, data = process(TWITTER, folder)
    assert record.dropped == {
        "author_with_few_tweets": 3,
        "author_without_truth": 1,
        "broken_xml_file": 1,
        "empty_document": 1,
        "repeated_tweet": 1,
        "short_tweet": 1,
        "stray_file": 1,
    }
    assert (record.rows, record.classes) == (160, {"age": 2, "identity": 4, "gender": 2})
    assert [record.inputs.vocabulary[i] for i in data.inputs[0, :2]] == ["young", word(100)]
    with pytest.raises(InputError, match="2 of 7 author files are unusable"):
        process(Twitter(min_tweets=30), folder)


def test_the_vocabulary_comes_from_training_rows_alone(tmp_path, process):
    table = tweet_table()
    table["text"] += [f" {word(1000 + row)}" * 2 for row in range(len(table))]
    table.to_csv(tmp_path / "tweets.tsv", sep="\t", index=False)
    record, data = process(TWITTER, tmp_path / "tweets.tsv")
    assert record.inputs.vocabulary[:2] == ("<pad>", "<unk>")
    assert ((data.inputs[:, -1] == 1).numpy() == (data.roles["split"] != "train")).all()


def test_the_2015_layout_and_a_table_give_what_the_2016_layout_gives(tmp_path, process):
    expected = process(TWITTER, write_pan(tmp_path / "2016"))
    folder = write_pan(tmp_path / "2015" / "en")
    truth = (folder / "truth.txt").read_text().replace("FEMALE", "F").replace("MALE", "M")
    (folder / "truth.txt").write_text(truth.replace("\n", ":::0.1:::0.2:::0.3:::0.4:::0.5\n"))
    for file in folder.glob("*.xml"):
        file.write_text(
            pd.Series(file.read_text()).str.replace(r' id="\d+" url="x"', "", regex=True)[0]
        )
    tweet_table().to_csv(tmp_path / "tweets.csv", sep=";", index=False)
    for source in (folder.parent, tmp_path / "tweets.csv"):
        record, data = process(TWITTER, source)
        assert record == expected[0]
        assert torch.equal(data.inputs, expected[1].inputs)


def test_xml_entities_and_a_missing_truth_file_are_refused(tmp_path, process):
    folder = write_pan(tmp_path / "pan")
    (folder / "truth.txt").unlink()
    with pytest.raises(InputError, match=r"no readable truth\.txt"):
        process(TWITTER, folder)
    (folder / "bomb.xml").write_text(
        '<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><author>&c;</author>'
    )
    with pytest.raises(InputError, match=r"bomb\.xml' declares XML entities"):
        process(TWITTER, folder)


def test_declared_datasets_of_each_kind(tmp_path, process):
    loans(200).to_csv(tmp_path / "loans.csv", index=False)
    recipe = DeclaredTable(
        target="repaid",
        sensitive={"gender": "sex", "size": "height"},
        bins={"height": 3},
        drop=("id",),
    )
    record, _ = process(recipe, tmp_path / "loans.csv")
    assert (record.features, record.classes) == (6, {"target": 2, "gender": 2, "size": 3})

    loans(200).assign(id=lambda t: t["id"] // 4).to_csv(tmp_path / "loans.csv", index=False)
    _, data = process(
        DeclaredTable(target="repaid", sensitive={"sex": "sex"}, group="id"), tmp_path / "loans.csv"
    )
    test = data.rows("test")
    assert (data.independent(test) // 4).tolist() == (test // 4).unique().tolist()

    tweet_table().rename(columns={"text": "Body"}).to_csv(tmp_path / "notes.csv", index=False)
    recipe = DeclaredText(target="age", sensitive={"gender": "gender"}, text="body")
    assert process(recipe, tmp_path / "notes.csv")[1].inputs.shape == (160, 22)

    names = [file.name for file in sorted(write_faces(tmp_path / "set" / "photos", 60).iterdir())]
    table = pd.DataFrame({"file": [f"photos\\{n}" for n in names[:30]] + names[30:] + ["gone.jpg"]})
    table.assign(kind=table.index % 2, s=table.index % 3).to_csv(
        tmp_path / "set" / "labels.csv", index=False
    )
    record, data = process(
        DeclaredImages(target="kind", sensitive={"s": "s"}, side=24), tmp_path / "set"
    )
    assert (data.inputs.shape, record.dropped) == (
        (60, 24, 24, 3),
        {"missing_or_unreadable_image": 1},
    )


@pytest.mark.parametrize("has_damaged_images", [False, True])
def test_a_sample_decodes_only_its_images_and_has_the_rows_of_a_full_read(
    tmp_path, monkeypatch, has_damaged_images
):
    write_faces(faces := tmp_path / "faces", count=200)
    for path in sorted(faces.iterdir())[::2] if has_damaged_images else ():
        path.write_bytes(path.name.encode())
    recipe = UtkFace(sample=60, side=16, max_unusable=0.6)
    whole = recipe.read_images(faces, None).raw
    decoded, decode = [], images.on_white
    monkeypatch.setattr(images, "on_white", lambda image: decoded.append(1) or decode(image))
    sampled = recipe.read(faces).raw
    rows = recipe.sampled_rows(len(whole))
    pd.testing.assert_frame_equal(sampled.iloc[rows], whole.iloc[rows])
    assert has_damaged_images or len(decoded) == 60
