"""UTKFace: how old is the person in this photograph, to the decade?"""

import re
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal

import pandas as pd

from infocensor.data.datasets.base import ImageDataset, Records
from infocensor.data.images import IMAGE_SUFFIXES, decode_images, squashed
from infocensor.data.sources import source_files

PUBLISHED_IMAGES = 22_013

GENDERS = ("male", "female")
RACES = ("white", "black", "asian", "indian")
_NAME = re.compile(r"(\d{1,3})_([01])_([0-4])_\d+")


def _labels(name: str) -> tuple[str, str, str]:
    """Returns the age decade, gender and race that an image's file name encodes."""
    age, gender, race = map(int, name.split("_")[:3])
    decade = min(age // 10, 9) * 10
    return f"{decade}-{decade + 9}" if decade < 90 else "90+", GENDERS[gender], RACES[race]


class UtkFace(ImageDataset):
    """Faces, with age as the target, and gender and race as sensitive attributes."""

    kind: Literal["utkface"] = "utkface"
    # The paper's authors kept duplicate images, which can then fall on both sides of a split.
    keep_repeats: bool = False

    def attributes(self) -> tuple[str, ...]:
        return ("gender", "race")

    def read_images(self, source: Path, only: Container[str] | None) -> Records:
        dropped, unusable, names = Counter[str](), Counter[str](), set[str]()

        def labelled_files() -> Iterator[tuple[str, bytes]]:
            for file in source_files(source):
                name = file.path.name
                if not file.has_suffix(*IMAGE_SUFFIXES):
                    dropped["stray_file"] += 1
                elif name in names:
                    # Some mirrors hold the same folder two or three times.
                    dropped["repeated_file"] += 1
                else:
                    names.add(name)
                    if not (fields := _NAME.match(name)):
                        unusable["malformed_name"] += 1
                    elif int(fields[3]) >= len(RACES):
                        dropped["other_race"] += 1
                    else:
                        yield name, file.read()

        decoded = sorted(decode_images(labelled_files(), squashed(self.side), only))
        images = [image for image in decoded if image.pixels is not None]
        unusable["unreadable_image"] = len(decoded) - len(images)
        self.check_unusable(source, unusable, len(names), "images")
        dropped.update(unusable)

        raw = pd.DataFrame(images, columns=["name", "digest", "pixels"]).set_index("name")
        raw["image"] = raw.index
        if not self.keep_repeats:
            raw = raw.drop_duplicates("digest")
            dropped["repeated_image"] = len(images) - len(raw)
        labels = pd.DataFrame(map(_labels, raw.index), raw.index, ["age", "gender", "race"])
        published = len(images) == PUBLISHED_IMAGES
        # A row's id is its file's name, which spells the labels out.
        return Records(raw, labels, dropped, published=published, private_columns=("row_id",))
