"""Generated data, in the formats of the real datasets. None of it is real."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from infocensor.data.dataset import Dataset, Labels, no_target
from infocensor.data.schema import InputFormat
from infocensor.data.splits import SplitConfig, draw_splits
from infocensor.models.networks import Mlp
from infocensor.serving.model import Model
from infocensor.serving.record import ModelRecord
from infocensor.tables.reader import as_table
from infocensor.tables.transform import TableTransform


def labels(codes):
    codes = torch.as_tensor(codes).long()
    return Labels(codes, tuple(str(code) for code in range(int(codes.max()) + 1)))


def planted(rows=2000, kind="vector", seed=0):
    """The target and the attribute are independent, and each is easy to read from the input."""
    generator = torch.Generator().manual_seed(seed)
    target, secret = torch.randint(2, (2, rows), generator=generator)
    if kind == "vector":
        inputs, size = torch.randn(rows, 8, generator=generator), 8
        inputs[:, 0] += 3 * target
        inputs[:, 1] += 4 * secret
    elif kind == "image":
        inputs, size = torch.randint(100, (rows, 24, 24, 3), generator=generator), 24
        inputs[..., 0] += 120 * target[:, None, None]
        inputs[..., 1] += 120 * secret[:, None, None]
        inputs = inputs.to(torch.uint8)
    else:
        inputs, size = torch.randint(6, 30, (rows, 10), generator=generator), 30
        inputs[:, 0], inputs[:, 2] = 2 + target, 4 + secret
        inputs[torch.arange(10) >= torch.randint(4, 10, (rows, 1), generator=generator)] = 0
        inputs = inputs.int()
    roles = draw_splits(np.arange(rows), SplitConfig())
    return Dataset(
        kind,
        inputs,
        size,
        labels(target),
        {"s": labels(secret)},
        np.arange(rows).astype(str),
        roles,
    )


def loans(rows, seed=0):
    rng = np.random.default_rng(seed)
    repaid, female = rng.integers(2, size=(2, rows))
    return pd.DataFrame(
        {
            "id": np.arange(rows) + 1000,
            "income": (40 + 25 * repaid + 8 * rng.normal(size=rows)).round(2),
            "height": (178 - 16 * female + 5 * rng.normal(size=rows)).round(1),
            "savings": np.where(rng.random(rows) < 0.1, np.nan, rng.gamma(2, 100, rows).round(2)),
            "town": rng.choice(["Malmö", "Zürich", "Porto"], rows),
            "sex": np.where(female, "female", "male"),
            "repaid": np.where(repaid, "yes", "no"),
        }
    )


def health_table(rows=600, seed=0):
    """Five usable features; of the last 30 rows, 10 each are of another year or lack a label."""
    rng = np.random.default_rng(seed)
    total = rows + 30
    age, (male, ill) = rng.integers(9, size=total), rng.integers(2, size=(2, total))
    table = pd.DataFrame({"MemberID_t": np.arange(total), "YEAR_t": "Y3", "trainset": ill})
    for decade in range(9):
        table[f"age_{decade}5"] = (age == decade).astype(int)
    table = table.assign(age_MISS=0, sexMALE=male, sexFEMALE=1 - male, sexMISS=0)
    for index, signal in enumerate([4 * ill, age, 3 * male, 0, 0]):
        table[f"pcg{index}"] = (signal + rng.normal(size=total)).round(3)
    table["rare"] = (np.arange(total) % 50 == 0).astype(int)
    for name in ("CharlsonIndexI_max", "CharlsonIndexI_ave", "Charlson>0", "DaysInHospital"):
        table[name] = ill
    table.loc[rows : rows + 9, "YEAR_t"] = "Y2"
    table.loc[rows + 10 : rows + 19, "sexMISS"] = 1
    table.loc[rows + 20 :, "age_MISS"] = 1
    return table


def jpeg(colour, seed, mode="RGB", side=32):
    noise = np.random.default_rng(seed).integers(40, size=(side, side, 3))
    image = io.BytesIO()
    Image.fromarray((np.array(colour) + noise).astype(np.uint8)).convert(mode).save(image, "JPEG")
    return image.getvalue()


def write_faces(folder: Path, count=120):
    folder.mkdir(parents=True)
    for index in range(count):
        age, gender, race = (5, 25, 95)[index % 3], index // 3 % 2, index // 6 % 4
        content = jpeg((2 * age, 150 * gender, 60 * race), index)
        (folder / f"{age}_{gender}_{race}_{20170101000 + index}.jpg.chip.jpg").write_bytes(content)
    return folder


def author_xml(tweets, first_id=0):
    documents = "".join(
        f'<document id="{first_id + index}" url="x"><![CDATA[{text}]]></document>\n'
        for index, text in enumerate(tweets)
    )
    return f'<?xml version="1.0"?><author lang="EN"><documents>{documents}</documents></author>'


def word(number):
    return "w" + "".join("abcdefghij"[int(digit)] for digit in str(number))


def tweet_table(authors=4, tweets=40):
    rng = np.random.default_rng(0)
    rows = [
        (
            f"author{a}",
            ("MALE", "FEMALE")[a // 2 % 2],
            ("25-34", "35-49")[a % 2],
            f"{('young', 'old')[a % 2]} {word(100 + a)} "
            + " ".join(word(w) for w in rng.integers(50, size=20)),
        )
        for a in range(authors)
        for _ in range(tweets)
    ]
    return pd.DataFrame(rows, columns=["author", "gender", "age", "text"])


def write_pan(folder: Path, authors=4, tweets=40):
    folder.mkdir(parents=True)
    truth = []
    for (author, gender, age), posts in tweet_table(authors, tweets).groupby(
        ["author", "gender", "age"]
    ):
        (folder / f"{author}.xml").write_text(author_xml(posts["text"]))
        truth.append(f"{author}:::{gender}:::{age}\n")
    (folder / "truth.txt").write_text("".join(truth))
    return folder


def survey(rows, seed=0):
    """Four categorical columns, with 240 distinct rows that all but fix `s`."""
    rng = np.random.default_rng(seed)
    cell = rng.integers(240, size=rows)
    codes = np.unravel_index(cell, (3, 4, 4, 5))
    table = pd.DataFrame(
        {n: [f"{n}{c}" for c in column] for n, column in zip("abcd", codes, strict=True)}
    )
    secret = (np.random.default_rng(0).permutation(240) % 2)[cell] ^ (rng.random(rows) < 0.08)
    return table.assign(id=np.arange(rows) + seed * 10**6, s=secret, y=codes[0] % 2)


def untrained(layout, network, release="sample", sensitive=("s",)):
    """A model with random weights, which has seen one row that no table holds."""
    record = ModelRecord(
        method="infocensor",
        config={},
        inputs=layout,
        network=network,
        release=release,
        target="y",
        classes=("0", "1"),
        sensitive=sensitive,
        private_columns=(),
    )
    censor = network.censor(layout.size, release).eval()
    return Model(record, censor, network.head(2).eval(), torch.zeros(1, dtype=torch.int64))


def table_model(features, release="sample", dim=8):
    transform = TableTransform.fit(as_table(features), "generated")
    layout = InputFormat(kind="vector", size=len(transform.features()), table=transform)
    return untrained(layout, Mlp(dim=dim, hidden=(32,)), release)


def embeddings(rows, seed=0, width=24):
    """Six topics. `s` shifts the first entry and scales the second, which no linear eraser sees."""
    rng = np.random.default_rng(seed)
    topic, secret = rng.integers(6, size=rows), rng.integers(2, size=rows)
    vectors = rng.normal(size=(rows, width))
    vectors += 1.2 * np.random.default_rng(0).normal(size=(6, width))[topic]
    vectors[:, 0] = 3 * secret + rng.normal(size=rows)
    vectors[:, 1] = (0.3 + 3 * secret) * rng.normal(size=rows)
    columns = {"id": np.arange(rows) + seed * 10**6, "topic": topic, "s": secret}
    return pd.DataFrame(columns | {"e": list(vectors.astype(np.float32))})


def moments(rows, seed=0):
    """Sentences on three topics. The relative whom one mentions gives `gender` away."""
    rng = np.random.default_rng(seed)
    relatives = {"m": ["wife", "girlfriend", "bride"], "f": ["husband", "boyfriend", "groom"]}
    deeds = {
        "food": ["baked bread", "made a soup", "fried some fish", "cooked rice"],
        "sport": ["ran a race", "played tennis", "scored a goal", "lifted weights"],
        "money": ["paid a bill", "sold some shares", "took out a loan", "filed the taxes"],
    }
    gender, topic = rng.choice(list(relatives), rows), rng.choice(list(deeds), rows)
    ids = np.arange(rows) + seed * 10**4
    text = [
        f"My {rng.choice(relatives[g])} {rng.choice(deeds[t])} on day {day}."
        for g, t, day in zip(gender, topic, ids, strict=True)
    ]
    return pd.DataFrame({"id": ids, "text": text, "gender": gender, "topic": topic})


def planted_for(method, rows, kind="vector"):
    """With a target, unless the method is only for data with none."""
    data = planted(rows, kind)
    return (
        data
        if "classes" in method.serves
        else replace(data, target=no_target(rows), keeps="geometry")
    )
