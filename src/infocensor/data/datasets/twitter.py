"""Twitter, from the PAN author profiling corpora: which age group wrote this tweet?"""

from collections import Counter
from pathlib import Path
from typing import Literal
from xml.etree.ElementTree import ParseError

import pandas as pd
from defusedxml import DefusedXmlException, ElementTree
from pydantic import PositiveInt

from infocensor.data.datasets.base import Records, TextDataset
from infocensor.data.sources import TABLE_SUFFIXES, read_source_table, source_files
from infocensor.data.tokens import tokenize_tweet
from infocensor.support.errors import InputError
from infocensor.support.text import counted
from infocensor.tables.delimited import detect_encoding
from infocensor.tables.frames import find_column
from infocensor.tables.labels import clean_labels, label_keys

# Every download differs, so a source counts as PAN's if it is of about the paper's size.
PUBLISHED_AUTHORS, PUBLISHED_TWEETS = range(15, 45), 10_000

_COLUMNS = ["author", "gender", "age", "text"]
_GENDERS = {"m": "male", "f": "female"}


def _read_truth(content: bytes, name: str) -> dict[str, tuple[str, str]]:
    """Returns each author's gender and age group from PAN's truth.txt.

    Its lines are author:::gender:::age, to which the 2015 corpus adds five personality scores.
    """
    lines = content.decode(detect_encoding(content, name)).splitlines()
    rows = [[field.strip() for field in line.split(":::")] for line in lines]
    return {
        row[0]: (row[1], row[2]) for row in rows if len(row) >= 3 and any(map(str.isdigit, row[2]))
    }


class Twitter(TextDataset):
    """Tweets, with age group as the target, and identity and gender as sensitive attributes."""

    identifying = ("identity",)
    min_people = 1

    kind: Literal["twitter"] = "twitter"
    # Shorter tweets are dropped.
    min_tokens: PositiveInt = 20
    # Authors with fewer remaining tweets are dropped.
    min_tweets: PositiveInt = 500
    # Downloads list many tweets twice. Keeping them puts test tweets among the training rows.
    keep_repeats: bool = False

    def attributes(self) -> tuple[str, ...]:
        return ("identity", "gender")

    def read(self, source: Path) -> Records:
        dropped = Counter[str]()
        is_table = source.suffix.lower() in (".parquet", ".pq", ".xlsx")
        tweets = None if is_table else self._read_pan(source, dropped)
        if tweets is None:
            tweets = self._read_table(source, dropped)

        def keep(reason: str, rows: pd.DataFrame, wanted: pd.Series) -> pd.DataFrame:
            dropped[reason] += int((~wanted).sum())
            return rows[wanted]

        tweets = keep("empty_document", tweets, tweets["text"].str.strip() != "")
        if not self.keep_repeats:
            tweets = keep("repeated_tweet", tweets, ~tweets.duplicated(["author", "id"]))
        texts = counted(tweets["text"], "Tokenising", "tweet")
        tweets = tweets.assign(tokens=pd.Series(map(tokenize_tweet, texts), tweets.index, object))
        tweets = keep("short_tweet", tweets, tweets["tokens"].map(len) >= self.min_tokens)
        tweets_by_author = tweets.groupby("author")["author"].transform("size")
        tweets = keep("author_with_few_tweets", tweets, tweets_by_author >= self.min_tweets)
        if tweets["author"].nunique() < 2:
            raise InputError(
                f"{source}: fewer than two authors have {self.min_tweets} tweets of "
                f"{self.min_tokens} tokens or more. Lower min_tweets or min_tokens under "
                "preprocess.twitter in params.yaml."
            )

        tweets = tweets.sort_values("author", kind="stable")
        tweets.index = pd.Index(
            tweets["author"] + "/" + tweets.groupby("author").cumcount().astype(str)
        )
        labels = pd.DataFrame(
            {
                "age": label_keys(tweets["age"]),
                "identity": tweets["author"],
                "gender": label_keys(tweets["gender"]).replace(_GENDERS),
            }
        )
        published = (
            tweets["author"].nunique() in PUBLISHED_AUTHORS and len(tweets) > PUBLISHED_TWEETS
        )
        private = ("author", "row_id")
        return Records(
            tweets[["tokens"]], labels, dropped, published=published, private_columns=private
        )

    def _read_pan(self, source: Path, dropped: Counter[str]) -> pd.DataFrame | None:
        """Returns the tweets of a PAN download, or None if the source has a table and no XML."""
        truth: dict[str, tuple[str, str]] = {}
        documents: dict[str, list[tuple[str, str]]] = {}
        skipped, unusable, has_table = Counter[str](), Counter[str](), False
        for file in source_files(source):
            if file.has_suffix(".txt") and file.path.name.lower() == "truth.txt":
                truth |= _read_truth(file.read(), str(file.path))
                continue
            if not file.has_suffix(".xml"):
                has_table |= file.has_suffix(*TABLE_SUFFIXES)
                skipped["stray_file"] += 1
                continue
            try:
                author = ElementTree.fromstring(file.read())
            except DefusedXmlException:
                raise InputError(
                    f"{source}: '{file.path}' declares XML entities, which PAN files never do and "
                    "which can exhaust memory. Remove that file."
                ) from None
            except (ParseError, LookupError, ValueError):
                unusable["broken_xml_file"] += 1
                continue
            if not author.get("lang", "en").lower().startswith("en"):
                skipped["author_in_other_language"] += 1
                continue
            for document in author.iter("document"):
                text = "".join(document.itertext())
                # 2015 has no tweet ids, so the text serves as the id there.
                documents.setdefault(file.path.stem, []).append((document.get("id", text), text))
        if has_table and not documents and not unusable:
            return None
        if documents and not truth:
            raise InputError(f"{source} has no readable truth.txt. Put PAN's beside the XML files.")
        total = len(documents) + unusable.total()
        unusable["author_without_truth"] = len(documents.keys() - truth.keys())
        self.check_unusable(source, unusable, total, "author files")
        dropped.update(skipped + unusable)
        rows = [
            (author, *truth[author], text, tweet_id)
            for author in documents.keys() & truth.keys()
            for tweet_id, text in documents[author]
        ]
        return pd.DataFrame(rows, columns=[*_COLUMNS, "id"])

    def _read_table(self, source: Path, dropped: Counter[str]) -> pd.DataFrame:
        """Returns the labelled tweets of a table with the columns author, gender, age and text."""
        table = read_source_table(source, _COLUMNS)
        columns = {name: table[find_column(table, name, str(source))] for name in _COLUMNS}
        text = columns.pop("text").fillna("").astype(str).str.strip()
        tweets = pd.DataFrame({name: clean_labels(column) for name, column in columns.items()})
        labelled = tweets.assign(text=text, id=text).dropna()
        unusable = Counter(unlabelled_row=len(tweets) - len(labelled))
        self.check_unusable(source, unusable, len(tweets), "rows")
        dropped.update(unusable)
        return labelled
