"""Columns that should not be features, must not be sent as ids, or may say whose a row is."""

import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.tables.column_types import flatten, parse_printed_objects
from infocensor.tables.embeddings import EMBEDDING_WIDTH, embedding_among, vector_entries
from infocensor.tables.frames import (
    NAMELESS,
    every_column,
    find_column,
    fold,
    gather,
    is_within,
    with_parents,
)
from infocensor.tables.labels import MANY_CLASSES, label_keys, likely_codes, missing_words
from infocensor.tables.reader import read_chunks
from infocensor.tables.selection import Selection
from infocensor.tables.shards import Source, is_source
from infocensor.tables.transform import MAX_CATEGORIES, Hints
from infocensor.tables.values import MISSING, holds_dates, is_number, refuse_encoded_vectors

COPY_AGREEMENT = 0.99
# A column is judged on a sample of its rows and people, and by this many characters at each end.
SAMPLE_ROWS, SAMPLE_PEOPLE, END = 20_000, 3000, 16
# An id's stem is sought in this many characters at each end.
KEPT_END = 128
# With no group given, this many values that each keep to one class are taken for people's ids.
LEAST_IDS = 20
# An id is shared if this share of its repeated values is several people's, and that matters once
# this share of the rows would be sent as another's very vector.
SHARED_IDS, EQUAL_RELEASES = 0.1, 0.01
COMMONEST_CLASSES, FALSE_ALARM = 20, 1e-6
# One person's rows agree on their labels: they differ less than this share as often as by chance.
MIXED = 0.25
# Fewer sets than this are categories. Past this share of repeated rows, people send several.
LEAST_SETS, MANY_REPEATS = 10, 0.05
ID_NAME = r"(^|[\W_])(?i:id|key|no)$|[a-z]I[dD]$"
PERSON_NAME = (
    r"(?i)(^|\.)(user|author|person|patient|speaker|participant)$|(user|author|person|patient|speaker"
    r"|participant|customer|client|subject|member|writer|employee|student)[\W_]?(id|key|no|number)$"
)
# A hash of 64 characters is still an id, and anything longer may be an encoded vector.
MAX_ID_LENGTH = 64
# The part of an id that may name its person.
_BREAK, _PART = "[#:_/|@.~ -]", "[^#:_/|@.~ -]+"
_STEMS = (
    # All but its last one, two or three parts, as in data/doc.pdf:3:0.
    *(rf"^(.+)(?:{_BREAK}{_PART}){{{parts}}}$" for parts in (1, 2, 3)),
    # What comes before an ending such as chunk_7.txt.
    rf"^(.+?){_BREAK}+[A-Za-z]*[_=-]?\d+(?:\.\w+)?$",
    # Its first part, all but that, and its last part.
    rf"^({_PART}){_BREAK}",
    rf"^{_PART}{_BREAK}(.+)$",
    rf"{_BREAK}({_PART})$",
)
# So many columns are tried in pairs, as the two parts of one id.
MAX_PAIRED_COLUMNS = 12
# No age or year takes more values.
MOST_AGES = 150


def looks_like_id(column: pd.Series) -> bool:
    """Nearly every row differs, and the values are text, a counter, or whole and named as ids."""
    if len(column) < 20 or column.iloc[:1000].nunique() < 0.95 * min(len(column), 1000):
        return False
    if not pd.api.types.is_numeric_dtype(column):
        # Amounts with a typing error among them are text too.
        return not any("." in str(cell) and is_number(cell) for cell in column.iloc[:20])
    values = column.dropna()
    if (values % 1 != 0).any():
        return False
    # As floats, since the span of 64-bit integers can overflow.
    span = float(values.max()) - float(values.min())
    counter = values.is_monotonic_increasing or span < 2 * len(values)
    return bool(counter or re.search(ID_NAME, str(column.name)))


def is_saved_index(column: pd.Series) -> bool:
    """As pandas writes one for rows that were filtered or shuffled."""
    nameless = NAMELESS.fullmatch(str(column.name))
    if not nameless or column.dtype.kind not in "iuf" or (column.dropna() % 1).any():
        return False
    # Each shard may count for itself.
    return column.name == "__index_level_0__" or column.is_unique


def copies(column: pd.Series, labels: pd.Series) -> bool:
    """Whether the label can be looked up from this column alone, by value or by thresholds."""
    codes = pd.factorize(labels)[0]
    errors_allowed = (1 - COPY_AGREEMENT) * (len(codes) - np.bincount(codes).max())
    numeric = pd.api.types.is_numeric_dtype(column)
    if column.nunique() <= len(column) / 10:
        counts = pd.crosstab(pd.factorize(column if numeric else label_keys(column))[0], codes)
        return bool(len(codes) - counts.max(axis=1).sum() <= errors_allowed)
    if not numeric:
        return False
    # Ties are shuffled, so that a file sorted by its label does not look like a copy.
    ties = np.random.default_rng(0).random(len(codes))
    ordered = codes[np.lexsort((ties, column.to_numpy(np.float64, na_value=np.nan)))]
    return bool((ordered[1:] != ordered[:-1]).sum() <= codes.max() + 2 * errors_allowed)


def _ends(column: pd.Series, end: int = END) -> pd.Series:
    """Returns each cell as text, without the middle of a long one."""
    cells = column.astype(object).map(str).astype(object).str.strip()
    return cells.where(cells.str.len() <= 2 * end, cells.str[:end] + cells.str[-end:])


def _spelling(cells: pd.Series) -> np.ndarray:
    """What an id can tell by: its place in order, its length, and each character."""
    ranks = [pd.to_numeric(cells, errors="coerce").rank().fillna(0), cells.rank(), cells.str.len()]
    padded = cells.str[:END].str.ljust(END) + cells.str[-END:].str.rjust(END)
    characters = padded.to_numpy(f"U{2 * END}")[:, None].view(np.uint32)
    features = np.column_stack([np.array(ranks).T, characters])
    return features[:, np.ptp(features, axis=0) > 0]


def tells(cells: pd.Series, labels: pd.Series, people: pd.Series | None) -> bool:
    """Whether a forest reads the label from the cell alone, for people whom it has not seen."""
    from scipy.stats import mannwhitneyu
    from sklearn.ensemble import RandomForestClassifier  # Slow to import.

    if people is None:
        by_value = labels.groupby(cells)
        are_ids = (
            by_value.ngroups >= LEAST_IDS and (by_value.transform("nunique") == 1).mean() > 0.9
        )
        people = cells if are_ids else labels.index.to_series()
    # One row for each person, so that a row which a tree has not seen is a new person's.
    rows = labels.index[~people.duplicated()][:SAMPLE_PEOPLE]
    common = labels[rows].value_counts().index[:COMMONEST_CLASSES]
    features, codes = _spelling(cells[rows]), common.get_indexer(pd.Index(labels[rows]))
    if len(common) < 2 or not features.size:
        return False
    forest = RandomForestClassifier(
        24, min_samples_leaf=3, max_features=0.5, oob_score=True, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        logits = forest.fit(features, codes).oob_decision_function_.T
    return any(
        mannwhitneyu(guess[codes == code], guess[codes != code], alternative="greater").pvalue
        < FALSE_ALARM / len(common)
        for code, guess in zip(forest.classes_, logits, strict=True)
    )


def is_shared(
    cells: pd.Series, inputs: pd.Series, labels: pd.Series, people: pd.Series | None
) -> bool:
    """Whether different people have one id and equal inputs. Keyed, they send equal releases."""
    by_id = (labels if people is None else people).groupby(cells)
    repeated = by_id.size() > 1
    if not repeated.any() or (by_id.nunique()[repeated] > 1).mean() <= SHARED_IDS:
        return False
    rows = pd.DataFrame({"id": cells, "inputs": inputs})
    if people is not None:
        rows = rows[~rows.assign(person=people).duplicated()]
    return bool(rows.duplicated().sum() > EQUAL_RELEASES * len(cells))


def _sample(chosen: Selection) -> pd.Index:
    order = np.random.default_rng(0).permutation(len(chosen.rest))
    return chosen.rest.index[order[:SAMPLE_ROWS]]


def _singles(columns: pd.DataFrame) -> list[str]:
    """Those that are no part of a vector."""
    runs = gather(list(columns.columns))
    return [name for _, run in runs if len(run) < EMBEDDING_WIDTH for name in run]


def _id_like_cells(part: pd.DataFrame, wanted: set[str]) -> pd.DataFrame:
    """Returns the wanted columns and their fields that hold single values, cut to a short text."""
    columns = [name for name in _singles(part) if is_within(name, wanted)]
    # The reader has left these texts as they were, and some may hold JSON.
    objects = pd.DataFrame({name: parse_printed_objects(part[name]) for name in columns})
    flat = flatten(objects, "", columns, needed=lambda name: False)
    return pd.DataFrame({name: _ends(flat[name], KEPT_END) for name in _singles(flat)})


def _unread_columns(path: Source, names: Sequence[str], chosen: Selection) -> pd.DataFrame:
    """Returns a sample of the columns that reading the file passed over, in bounded memory."""
    wanted, rows = set(map(fold, names)), _sample(chosen)
    request: dict[str, Any] = {
        "text": [*names, *chosen.sensitive],
        "use": lambda name: fold(name) in with_parents(wanted),
        # A column that cannot be read cannot be an id either.
        "optional": every_column,
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            chunks = read_chunks(path, **request)
            return pd.concat(_id_like_cells(c[c.index.isin(rows)], wanted) for c in chunks)
    except InputError:
        # One of them is too large, or clashes with another's name. The others still count.
        each = [_unread_columns(path, [name], chosen) for name in names if len(names) > 1]
        return pd.concat([pd.DataFrame(index=rows), *each], axis=1)


def spare_columns(chosen: Selection, origin: Any) -> pd.DataFrame:
    """Returns the columns that are neither inputs nor labels. Of a file's unread ones, a sample."""
    others, unread = chosen.other_columns(), _singles(pd.DataFrame(columns=list(chosen.unread)))
    if unread and is_source(origin):
        sampled = _unread_columns(origin, unread, chosen)
        others = others.drop(columns=[*unread, *sampled], errors="ignore").join(sampled)
    return others


def _repeat(sets: np.ndarray, share: float) -> bool:
    return LEAST_SETS <= len(np.unique(sets)) < (1 - share) * len(sets)


def keep_to_one_class(sets: np.ndarray, codes: np.ndarray, repeats: float) -> bool:
    """Whether over this share of the rows repeat another's set, and a set's rows share a class
    far more than chance would have it. A few sets for each class are only categories."""
    if not _repeat(sets, repeats) or len(np.unique(sets)) <= 2 * len(np.unique(codes)):
        return False
    return _share_a_class(sets, codes)


def _share_a_class(sets: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the rows of each set share a class far more often than by chance."""
    # Shuffled within each set, since the table may be sorted by the attribute.
    order = np.lexsort((np.random.default_rng(0).random(len(sets)), sets))
    differ = np.diff(codes[order])[np.diff(sets[order]) == 0] != 0
    by_chance = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    return bool(differ.size and differ.mean() < MIXED * by_chance)


def _is_binned_into(cells: pd.Series, labels: pd.Series) -> bool:
    """Whether the attribute was cut from this amount or date, as a band is from an age."""
    values, name = pd.to_numeric(cells, errors="coerce"), str(cells.name)
    # Ids are often given out class by class too, but they count up.
    counter = values.min() in (0, 1) or MOST_AGES < values.nunique() == np.ptp(values) + 1
    if values.isna().any() and holds_dates(cells):
        values = pd.to_datetime(cells, errors="coerce", format="mixed", utc=True)
    if values.isna().any() or re.search(ID_NAME, name):
        return False
    ordered = labels[values.sort_values().index].to_numpy()
    is_continuous = not counter or fold(name) in fold(str(labels.name))
    return is_continuous and (ordered[1:] != ordered[:-1]).sum() < labels.nunique()


class PersonColumn(NamedTuple):
    """A column, or a pair of them, that seems to say whose each row is."""

    names: tuple[str, ...]
    # What names the person: its whole value, a stem such as doc in doc#chunk7, or its lower case.
    by: Literal["value", "stem", "lower case"] = "value"

    def describe(self) -> str:
        """Returns it as the subject of a sentence."""
        quoted = " with ".join(f"'{name}'" for name in self.names)
        forms = {"value": "{}", "stem": "A part of {}", "lower case": "In lower case, {}"}
        return forms[self.by].format(quoted)

    def remedy(self) -> str:
        """Returns how an audit is told of these people."""
        return {
            "value": "pass " + " ".join(f"--group '{name}'" for name in self.names),
            "stem": "put that part into a column of its own, and pass that as --group",
            "lower case": "give each person one spelling",
        }[self.by]


def _set_numbers(cells: pd.Series) -> np.ndarray:
    """Returns a number for each row, which equal cells share. An empty cell gets its own."""
    numbers = pd.factorize(cells.mask(cells.isin([*MISSING, "None"])))[0]
    return np.where(numbers < 0, -1 - np.arange(len(numbers)), numbers)


def _stems(cells: pd.Series) -> Iterator[pd.Series]:
    """Yields the possible stems of ids that have several parts."""
    first = cells.iloc[:20]
    is_prose = first.str.count(" ").mean() > 2
    if not (is_prose or all(map(is_number, first)) or holds_dates(first)):
        for pattern in _STEMS:
            yield cells.str.extract(pattern, expand=False)


def _pair_of_columns(
    sets: dict[str, np.ndarray], codes: np.ndarray, repeats: float
) -> PersonColumn | None:
    """Returns two columns whose values keep to one class only together, as tenant and seat do."""
    mixed = [
        n
        for n in sets
        if 1 < len(np.unique(sets[n])) < len(codes) and not _share_a_class(sets[n], codes)
    ]
    for pair in combinations(mixed[:MAX_PAIRED_COLUMNS], 2):
        joint = np.unique(np.stack([sets[name] for name in pair]), axis=1, return_inverse=True)[1]
        if keep_to_one_class(joint.ravel(), codes, repeats):
            return PersonColumn(pair)
    return None


def person_column(spare: pd.DataFrame, chosen: Selection, attribute: str) -> PersonColumn | None:
    """Returns the first column that looks like a person's id, if any does.

    Its values, or their stems, repeat, and either its name says so or each keeps to one class.
    Beside a group that has several rows, only such a name counts, if it spans several groups.
    """
    labels = chosen.sensitive[attribute][_sample(chosen)].dropna()
    pooled = chosen.groups is not None and chosen.groups.dropna().duplicated().any()
    if chosen.groups is not None:
        labels = labels[~chosen.groups[labels.index].duplicated()]
    # A sample holds fewer of each person's rows.
    repeats, codes = MANY_REPEATS * min(1, SAMPLE_ROWS / len(chosen.rest)), pd.factorize(labels)[0]
    # An input is meant as one, unless it is named as an id or has too many categories to be of use.
    inputs = [
        cells
        for name, cells in chosen.rest[_singles(chosen.rest)].items()
        if any(re.search(pattern, str(name)) for pattern in (PERSON_NAME, ID_NAME))
        or (cells.dtype.kind not in "biuf" and cells.nunique() > MAX_CATEGORIES)
    ]
    by_stem, by_name, candidates = None, None, {}
    for column in (*(spare[name] for name in _singles(spare)), *inputs):
        name = str(column.name)
        # One part of a person's id repeats by design, as a user's number does in each tenant.
        named = re.search(PERSON_NAME, name) and name not in chosen.group_columns
        if pooled and not named:
            continue
        cells = _ends(column.reindex(labels.index), KEPT_END)
        candidates[name] = sets = _set_numbers(cells)
        if named and _repeat(sets, repeats):
            by_name = by_name or PersonColumn((name,))
        if chosen.groups is None and keep_to_one_class(sets, codes, repeats):
            if named or not _is_binned_into(cells[sets >= 0], labels[sets >= 0]):
                return PersonColumn((name,))
        elif not (pooled or by_stem) and column.dtype.kind not in "biufmM":
            stems = map(_set_numbers, _stems(cells))
            if any(keep_to_one_class(numbers, codes, repeats) for numbers in stems):
                by_stem = PersonColumn((name,), "stem")
    if chosen.groups is None:
        # A stem comes last, since whole columns are easier to pass as the group.
        return _pair_of_columns(candidates, codes, repeats) or by_name or by_stem
    folded = _set_numbers(chosen.groups[labels.index].astype(str).str.casefold())
    # Ids that are alike by chance, as short ones in base 64 are, do not share a class.
    if keep_to_one_class(folded, codes, repeats):
        return PersonColumn(tuple(chosen.group_columns) or ("group",), "lower case")
    return by_name or by_stem


def proxy_columns(columns: pd.DataFrame, chosen: Selection) -> dict[str, str]:
    """Those that tell an attribute, each with the first that it tells. A vector is no id."""
    single = _singles(columns)
    if not single:
        return {}
    found, sample = dict[str, str](), _sample(chosen)
    numbers = pd.Series(chosen.group_numbers(), chosen.rest.index)
    hashes = pd.util.hash_pandas_object(chosen.rest.loc[sample], index=False)
    for attribute, column in chosen.sensitive.items():
        labels = column[sample].dropna()
        people = None if chosen.groups is None else numbers[labels.index]
        inputs = hashes[labels.index]
        for name in (name for name in single if name not in found):
            cells = _ends(columns[name].reindex(labels.index))
            if is_shared(cells, inputs, labels, people) or tells(cells, labels, people):
                found[name] = attribute
    return found


def code_warning(name: object, codes: Sequence[float]) -> str:
    listed, flags = ([f"{start}{code:.12g}" for code in codes] for start in ("", "--missing="))
    return (
        f"In '{name}', {' and '.join(listed)} may stand for a missing value. If so, pass "
        f"{' '.join(flags)}, and if not, --missing ''."
    )


def code_warnings(frame: pd.DataFrame, hints: Hints) -> list[str]:
    said, found = missing_words(hints.missing), []
    for name in _singles(frame) if "" not in said else ():
        if frame[name].dtype.kind in "iuf":
            counts = frame[name].value_counts()
            codes = [c for c in likely_codes(frame[name]) if counts.get(c, 0) > 1]
            if unsaid := [code for code in codes if f"{code:.12g}" not in said]:
                found.append(code_warning(name, unsaid))
    return found


def named_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A column with no name is most often a saved index, which new rows would lack."""
    if nameless := [name for name in frame.columns if NAMELESS.fullmatch(name)]:
        warnings.warn(
            f"A column with no name is no input: {', '.join(nameless[:10])}. To use it, name it.",
            stacklevel=2,
        )
    return frame.drop(columns=nameless)


def column_warnings(
    chosen: Selection, hints: Hints | None = None, *, inputs: bool = True, task_said: bool = False
) -> list[str]:
    hints, found = hints or Hints(), []
    said = {
        find_column(chosen.whole, name, chosen.source)
        for name in (*hints.categorical, *hints.numeric)
    }
    for both in set(map(fold, hints.categorical)) & set(map(fold, hints.numeric)):
        raise InputError(f"'{both}' cannot be both --categorical and --numeric.")
    target = [] if task_said or chosen.target is None else [chosen.target]
    for labels in (*target, *chosen.sensitive.values()):
        many = len(classes := labels.unique()) > MANY_CLASSES
        if many and labels.name not in said and np.mean(list(map(is_number, classes))) > 0.8:
            found.append(
                f"'{labels.name}' has {len(classes)} different numbers, and each becomes a class "
                "of its own. For an amount, pass "
                f"{'--task regression or ' * (labels is chosen.target)}"
                f"--bins '{labels.name}=4'. If they are classes, pass --categorical "
                f"'{labels.name}'."
            )
    if chosen.amounts is None and chosen.target is not None and hints.missing is None:
        found += code_warnings(pd.to_numeric(chosen.target, errors="coerce").to_frame(), hints)
    found += code_warnings(chosen.rest, hints) if inputs else []
    entries = vector_entries(chosen.rest)
    for name, column in chosen.rest.items() if inputs else ():
        if holds_dates(column) or name in said:
            continue
        if name not in entries and looks_like_id(column):
            refuse_encoded_vectors(column, chosen.source, MAX_ID_LENGTH)
            found.append(f"'{name}' looks like an id. Leave it out with --drop.")
        elif chosen.target is not None and copies(column, chosen.target):
            found.append(
                f"'{name}' copies the target, which makes the accuracy meaningless. "
                "Leave it out with --drop."
            )
        elif not pd.api.types.is_numeric_dtype(column) and column.nunique() > MAX_CATEGORIES:
            found.append(
                f"'{name}' has {column.nunique():,} different values. At most {MAX_CATEGORIES} are "
                f"told apart, if {MIN_PEOPLE} people share each. For amounts, pass --numeric."
            )
    return found


def geometry_columns(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """The columns whose geometry is meant. With no target to ignore it, an id would shape that."""
    if (names := embedding_among(frame)) and (
        others := [n for n in frame.columns if n not in names]
    ):
        warnings.warn(
            f"Only the embedding is an input, and not {', '.join(others[:10])}. To choose "
            "otherwise, pass --features.",
            stacklevel=2,
        )
        return frame[names]
    for name, column in frame.items():
        if looks_like_id(column):
            refuse_encoded_vectors(column, source, MAX_ID_LENGTH)
            raise InputError(
                f"{source}: '{name}' looks like an id or a text. Leave it out with --drop, "
                "embed it with --text or --image, or name the inputs with --features."
            )
    return frame
