"""Checks for columns that should not be inputs, must not be sent as ids, or identify people."""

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
from infocensor.tables.embeddings import MIN_EMBEDDING_DIMENSION, embedding_among, vector_entries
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

# The share of the majority-class baseline's errors that a copy of the target removes.
COPY_AGREEMENT = 0.99
# A column is checked on a sample of its rows and people, and by this many characters at each end.
SAMPLE_ROWS, SAMPLE_PEOPLE, END_CHARACTERS = 20_000, 3000, 16
# The stem of an id (doc in doc#chunk7) is looked for in this many characters at each end.
STEM_END_CHARACTERS = 128
# Without a group, a column counts as people's ids if it has this many values, each of one class.
MIN_IDS = 20
# An id column is shared if over the first fraction of its repeated values belong to several people.
# That matters once over the second fraction of the rows would get another person's exact release.
SHARED_IDS, EQUAL_RELEASES = 0.1, 0.01
# The test for a proxy covers this many classes, with this family-wise false positive rate.
COMMONEST_CLASSES, FALSE_ALARM = 20, 1e-6
# Rows count as one person's if their labels differ at less than this fraction of the chance rate.
MAX_DISAGREEMENT = 0.25
# A column with fewer distinct values than the first number holds categories, not people. If over
# the second fraction of the rows repeat an id, people have several records each.
MIN_SETS, MANY_REPEATS = 10, 0.05
ID_NAME = r"(^|[\W_])(?i:id|key|no)$|[a-z]I[dD]$"
PERSON_NAME = (
    r"(?i)(^|\.)(user|author|person|patient|speaker|participant)$|(user|author|person|patient|speaker"
    r"|participant|customer|client|subject|member|writer|employee|student)[\W_]?(id|key|no|number)$"
)
# A hash of 64 characters is still an id, and anything longer may be an encoded vector.
MAX_ID_LENGTH = 64
# Patterns for the stem of an id, which is the part that may identify its person.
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
# At most this many columns are tried in pairs, as the two parts of one id.
MAX_PAIRED_COLUMNS = 12
# A column of ages or years has at most this many distinct values.
MAX_DISTINCT_AGES = 150


def looks_like_id(column: pd.Series) -> bool:
    """Returns whether a column seems to hold row ids.

    Nearly all its values differ, and they are text, a counter, or integers under a name like an
    id's.
    """
    if len(column) < 20 or column.iloc[:1000].nunique() < 0.95 * min(len(column), 1000):
        return False
    if not pd.api.types.is_numeric_dtype(column):
        # Continuous values with a typing error among them are also read as text.
        return not any("." in str(cell) and is_number(cell) for cell in column.iloc[:20])
    values = column.dropna()
    if (values % 1 != 0).any():
        return False
    # The span is computed in floats, since 64-bit integers can overflow.
    span = float(values.max()) - float(values.min())
    counter = values.is_monotonic_increasing or span < 2 * len(values)
    return bool(counter or re.search(ID_NAME, str(column.name)))


def is_saved_index(column: pd.Series) -> bool:
    """Returns whether this is the index that pandas saves for filtered or shuffled rows."""
    nameless = NAMELESS.fullmatch(str(column.name))
    if not nameless or column.dtype.kind not in "iuf" or (column.dropna() % 1).any():
        return False
    # Parquet's index need not be unique, since each shard may number its own rows.
    return column.name == "__index_level_0__" or column.is_unique


def copies(column: pd.Series, labels: pd.Series) -> bool:
    """Returns whether this column alone determines the label, by its value or by thresholds."""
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


def _ends(column: pd.Series, end: int = END_CHARACTERS) -> pd.Series:
    """Returns each cell as text, without the middle of a long one."""
    cells = column.astype(object).map(str).astype(object).str.strip()
    return cells.where(cells.str.len() <= 2 * end, cells.str[:end] + cells.str[-end:])


def _spelling_features(cells: pd.Series) -> np.ndarray:
    """Returns the features through which an id can leak: its rank, length and characters."""
    ranks = [pd.to_numeric(cells, errors="coerce").rank().fillna(0), cells.rank(), cells.str.len()]
    heads = cells.str[:END_CHARACTERS].str.ljust(END_CHARACTERS)
    tails = cells.str[-END_CHARACTERS:].str.rjust(END_CHARACTERS)
    characters = (heads + tails).to_numpy(f"U{2 * END_CHARACTERS}")[:, None].view(np.uint32)
    features = np.column_stack([np.array(ranks).T, characters])
    return features[:, np.ptp(features, axis=0) > 0]


def predicts_label(cells: pd.Series, labels: pd.Series, people: pd.Series | None) -> bool:
    """Returns whether a random forest predicts the label from the cell alone, for unseen people.

    For each common class, a Mann-Whitney test on the out-of-bag probabilities decides, with a
    Bonferroni correction over the classes.
    """
    from scipy.stats import mannwhitneyu
    from sklearn.ensemble import RandomForestClassifier  # Slow to import.

    if people is None:
        by_value = labels.groupby(cells)
        are_ids = by_value.ngroups >= MIN_IDS and (by_value.transform("nunique") == 1).mean() > 0.9
        people = cells if are_ids else labels.index.to_series()
    # With one row for each person, an out-of-bag row belongs to a person whom the tree never saw.
    rows = labels.index[~people.duplicated()][:SAMPLE_PEOPLE]
    common = labels[rows].value_counts().index[:COMMONEST_CLASSES]
    features, codes = _spelling_features(cells[rows]), common.get_indexer(pd.Index(labels[rows]))
    if len(common) < 2 or not features.size:
        return False
    forest = RandomForestClassifier(
        24, min_samples_leaf=3, max_features=0.5, oob_score=True, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        probabilities = forest.fit(features, codes).oob_decision_function_.T
    return any(
        mannwhitneyu(scores[codes == code], scores[codes != code], alternative="greater").pvalue
        < FALSE_ALARM / len(common)
        for code, scores in zip(forest.classes_, probabilities, strict=True)
    )


def is_shared_id(
    cells: pd.Series, inputs: pd.Series, labels: pd.Series, people: pd.Series | None
) -> bool:
    """Returns whether different people often have both the same id and the same inputs.

    If the noise is keyed by that id, those people send identical releases.
    """
    by_id = (labels if people is None else people).groupby(cells)
    repeated = by_id.size() > 1
    if not repeated.any() or (by_id.nunique()[repeated] > 1).mean() <= SHARED_IDS:
        return False
    rows = pd.DataFrame({"id": cells, "inputs": inputs})
    if people is not None:
        rows = rows[~rows.assign(person=people).duplicated()]
    return bool(rows.duplicated().sum() > EQUAL_RELEASES * len(cells))


def _sample(selection: Selection) -> pd.Index:
    """Returns the index of a fixed random sample of the rows."""
    order = np.random.default_rng(0).permutation(len(selection.rest))
    return selection.rest.index[order[:SAMPLE_ROWS]]


def _scalar_columns(columns: pd.DataFrame) -> list[str]:
    """Returns the names of the columns that are not entries of a long vector."""
    runs = gather(list(columns.columns))
    return [name for _, run in runs if len(run) < MIN_EMBEDDING_DIMENSION for name in run]


def _id_like_cells(part: pd.DataFrame, wanted: set[str]) -> pd.DataFrame:
    """Returns the wanted columns and their fields that hold single values, cut to a short text."""
    columns = [name for name in _scalar_columns(part) if is_within(name, wanted)]
    # The reader has left these texts as they were, and some may hold JSON.
    objects = pd.DataFrame({name: parse_printed_objects(part[name]) for name in columns})
    flat = flatten(objects, "", columns, needed=lambda name: False)
    return pd.DataFrame(
        {name: _ends(flat[name], STEM_END_CHARACTERS) for name in _scalar_columns(flat)}
    )


def _unread_columns(path: Source, names: Sequence[str], selection: Selection) -> pd.DataFrame:
    """Returns a sample of the columns that were skipped on loading, read in bounded memory."""
    wanted, rows = set(map(fold, names)), _sample(selection)
    request: dict[str, Any] = {
        "text": [*names, *selection.sensitive],
        "use": lambda name: fold(name) in with_parents(wanted),
        # A column that cannot be read cannot be an id either.
        "optional": every_column,
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            chunks = read_chunks(path, **request)
            return pd.concat(_id_like_cells(c[c.index.isin(rows)], wanted) for c in chunks)
    except InputError:
        # One column is too large, or its name clashes with another's, so each is tried alone.
        each = [_unread_columns(path, [name], selection) for name in names if len(names) > 1]
        return pd.concat([pd.DataFrame(index=rows), *each], axis=1)


def spare_columns(selection: Selection, origin: Any) -> pd.DataFrame:
    """Returns the columns that are neither inputs nor labels.

    Columns that were skipped when the file `origin` was loaded have values only for a sample of the
    rows.
    """
    others = selection.other_columns()
    unread = _scalar_columns(pd.DataFrame(columns=list(selection.unread)))
    if unread and is_source(origin):
        sampled = _unread_columns(origin, unread, selection)
        others = others.drop(columns=[*unread, *sampled], errors="ignore").join(sampled)
    return others


def _sets_repeat(sets: np.ndarray, share: float) -> bool:
    """Returns whether there are enough sets, and over this share of the rows repeat one."""
    return MIN_SETS <= len(np.unique(sets)) < (1 - share) * len(sets)


def sets_look_like_people(sets: np.ndarray, codes: np.ndarray, repeats: float) -> bool:
    """Returns whether these sets of rows look like people: each has one class, and rows repeat.

    `sets` numbers each row's set, and `codes` its class. Over the share `repeats` of the rows must
    repeat another row's set, and a set's rows must share a class far more often than by chance.
    With only a few sets for each class, the sets count as categories.
    """
    if not _sets_repeat(sets, repeats) or len(np.unique(sets)) <= 2 * len(np.unique(codes)):
        return False
    return _share_a_class(sets, codes)


def _share_a_class(sets: np.ndarray, codes: np.ndarray) -> bool:
    """Returns whether the rows of each set share a class far more often than by chance."""
    # Rows are shuffled within each set, since the table may be sorted by the attribute.
    order = np.lexsort((np.random.default_rng(0).random(len(sets)), sets))
    differ = np.diff(codes[order])[np.diff(sets[order]) == 0] != 0
    by_chance = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    return bool(differ.size and differ.mean() < MAX_DISAGREEMENT * by_chance)


def _is_binned_into(cells: pd.Series, labels: pd.Series) -> bool:
    """Returns whether the labels are bins of this number or date, as age bands are of an age."""
    values, name = pd.to_numeric(cells, errors="coerce"), str(cells.name)
    # Ids are often assigned class by class too, but unlike a measurement they are consecutive.
    distinct = values.nunique()
    counter = values.min() in (0, 1) or (
        distinct > MAX_DISTINCT_AGES and distinct == np.ptp(values) + 1
    )
    if values.isna().any() and holds_dates(cells):
        values = pd.to_datetime(cells, errors="coerce", format="mixed", utc=True)
    if values.isna().any() or re.search(ID_NAME, name):
        return False
    ordered = labels[values.sort_values().index].to_numpy()
    is_continuous = not counter or fold(name) in fold(str(labels.name))
    return is_continuous and (ordered[1:] != ordered[:-1]).sum() < labels.nunique()


class PersonColumn(NamedTuple):
    """A column, or a pair of columns, that seems to identify each row's person."""

    names: tuple[str, ...]
    # What identifies the person: the whole value, a stem such as doc in doc#chunk7, or the value in
    # lower case.
    by: Literal["value", "stem", "lower case"] = "value"

    def describe(self) -> str:
        """Returns a phrase for the column that can be the subject of a sentence."""
        quoted = " with ".join(f"'{name}'" for name in self.names)
        forms = {"value": "{}", "stem": "A part of {}", "lower case": "In lower case, {}"}
        return forms[self.by].format(quoted)

    def remedy(self) -> str:
        """Returns what the user should do so that the audit groups rows by these people."""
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
    """Returns two columns that identify a person only together, as tenant and seat do."""
    mixed = [
        n
        for n in sets
        if 1 < len(np.unique(sets[n])) < len(codes) and not _share_a_class(sets[n], codes)
    ]
    for pair in combinations(mixed[:MAX_PAIRED_COLUMNS], 2):
        joint = np.unique(np.stack([sets[name] for name in pair]), axis=1, return_inverse=True)[1]
        if sets_look_like_people(joint.ravel(), codes, repeats):
            return PersonColumn(pair)
    return None


def person_column(spare: pd.DataFrame, selection: Selection, attribute: str) -> PersonColumn | None:
    """Returns the first column that looks like a person's id, or None.

    Its values or their stems repeat, and either it is named like a person's id or each value has
    one class. If the user's groups already have several rows, only a column with such a name
    counts, and only if its values span several groups.
    """
    labels = selection.sensitive[attribute][_sample(selection)].dropna()
    has_repeated_groups = (
        selection.groups is not None and selection.groups.dropna().duplicated().any()
    )
    if selection.groups is not None:
        labels = labels[~selection.groups[labels.index].duplicated()]
    codes = pd.factorize(labels)[0]
    # A sample holds fewer of each person's rows, so fewer repeats are required of it.
    repeats = MANY_REPEATS * min(1, SAMPLE_ROWS / len(selection.rest))
    # An input column is checked only if it is named like an id, or has too many categories to use.
    inputs = [
        cells
        for name, cells in selection.rest[_scalar_columns(selection.rest)].items()
        if any(re.search(pattern, str(name)) for pattern in (PERSON_NAME, ID_NAME))
        or (cells.dtype.kind not in "biuf" and cells.nunique() > MAX_CATEGORIES)
    ]
    by_stem, by_name, candidates = None, None, {}
    for column in (*(spare[name] for name in _scalar_columns(spare)), *inputs):
        name = str(column.name)
        # One part of a person's id repeats by design, as a user's number does in each tenant.
        named = re.search(PERSON_NAME, name) and name not in selection.group_columns
        if has_repeated_groups and not named:
            continue
        cells = _ends(column.reindex(labels.index), STEM_END_CHARACTERS)
        candidates[name] = sets = _set_numbers(cells)
        if named and _sets_repeat(sets, repeats) and by_name is None:
            by_name = PersonColumn((name,))
        if selection.groups is None and sets_look_like_people(sets, codes, repeats):
            if named or not _is_binned_into(cells[sets >= 0], labels[sets >= 0]):
                return PersonColumn((name,))
        elif not (has_repeated_groups or by_stem) and column.dtype.kind not in "biufmM":
            stems = map(_set_numbers, _stems(cells))
            if any(sets_look_like_people(numbers, codes, repeats) for numbers in stems):
                by_stem = PersonColumn((name,), "stem")
    if selection.groups is None:
        # A stem comes last, since whole columns are easier to pass as the group.
        return _pair_of_columns(candidates, codes, repeats) or by_name or by_stem
    folded = _set_numbers(selection.groups[labels.index].astype(str).str.casefold())
    # Ids that are alike by chance, as short ones in base 64 are, do not share a class.
    if sets_look_like_people(folded, codes, repeats):
        return PersonColumn(tuple(selection.group_columns) or ("group",), "lower case")
    return by_name or by_stem


def proxy_columns(columns: pd.DataFrame, selection: Selection) -> dict[str, str]:
    """Returns the columns that would leak an attribute if they were sent as ids.

    Each is mapped to the first attribute that it leaks. Entries of vectors are skipped, since they
    cannot be ids.
    """
    names = _scalar_columns(columns)
    if not names:
        return {}
    proxies, sample = dict[str, str](), _sample(selection)
    numbers = pd.Series(selection.group_numbers(), selection.rest.index)
    hashes = pd.util.hash_pandas_object(selection.rest.loc[sample], index=False)
    for attribute, column in selection.sensitive.items():
        labels = column[sample].dropna()
        people = None if selection.groups is None else numbers[labels.index]
        inputs = hashes[labels.index]
        for name in (name for name in names if name not in proxies):
            cells = _ends(columns[name].reindex(labels.index))
            if is_shared_id(cells, inputs, labels, people) or predicts_label(cells, labels, people):
                proxies[name] = attribute
    return proxies


def code_warning(name: object, codes: Sequence[float]) -> str:
    """Returns the warning that these numbers in a column may be codes for a missing value."""
    listed = [f"{code:.12g}" for code in codes]
    flags = [f"--missing={code}" for code in listed]
    return (
        f"In '{name}', {' and '.join(listed)} may stand for a missing value. If so, pass "
        f"{' '.join(flags)}, and if not, --missing ''."
    )


def code_warnings(frame: pd.DataFrame, hints: Hints) -> list[str]:
    """Returns a warning for each numeric column with undeclared codes for a missing value."""
    declared = missing_words(hints.missing)
    if "" in declared:
        return []
    messages = []
    for name in _scalar_columns(frame):
        if frame[name].dtype.kind in "iuf":
            counts = frame[name].value_counts()
            codes = [c for c in likely_codes(frame[name]) if counts.get(c, 0) > 1]
            if undeclared := [code for code in codes if f"{code:.12g}" not in declared]:
                messages.append(code_warning(name, undeclared))
    return messages


def named_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the table without its nameless columns, and warns if there were any.

    A column with no name is most often a saved index, which new rows would lack.
    """
    if nameless := [name for name in frame.columns if NAMELESS.fullmatch(name)]:
        warnings.warn(
            f"Columns with no name are not used as inputs: {', '.join(nameless[:10])}. To use one, "
            "give it a name.",
            stacklevel=2,
        )
    return frame.drop(columns=nameless)


def column_warnings(
    selection: Selection,
    hints: Hints | None = None,
    *,
    inputs: bool = True,
    task_is_stated: bool = False,
) -> list[str]:
    """Returns warnings about label and input columns that the user may have misdeclared.

    The input columns are checked only if `inputs` is set. `task_is_stated` means that the user has
    stated the kind of task, so a target with many numeric classes is intended.
    """
    hints, messages = hints or Hints(), []
    declared = {
        find_column(selection.whole, name, selection.source)
        for name in (*hints.categorical, *hints.numeric)
    }
    for both in set(map(fold, hints.categorical)) & set(map(fold, hints.numeric)):
        raise InputError(f"'{both}' cannot be both --categorical and --numeric.")
    target = [] if task_is_stated or selection.target is None else [selection.target]
    for labels in (*target, *selection.sensitive.values()):
        classes = labels.unique()
        many = len(classes) > MANY_CLASSES
        if many and labels.name not in declared and np.mean(list(map(is_number, classes))) > 0.8:
            regression = "--task regression or " if labels is selection.target else ""
            messages.append(
                f"'{labels.name}' has {len(classes)} different numbers, and each becomes a class "
                f"of its own. If they are continuous values, pass {regression}"
                f"--bins '{labels.name}=4'. If they are classes, pass --categorical "
                f"'{labels.name}'."
            )
    if selection.amounts is None and selection.target is not None and hints.missing is None:
        messages += code_warnings(
            pd.to_numeric(selection.target, errors="coerce").to_frame(), hints
        )
    if not inputs:
        return messages
    messages += code_warnings(selection.rest, hints)
    entries = vector_entries(selection.rest)
    for name, column in selection.rest.items():
        if holds_dates(column) or name in declared:
            continue
        if name not in entries and looks_like_id(column):
            refuse_encoded_vectors(column, selection.source, MAX_ID_LENGTH)
            messages.append(f"'{name}' looks like an id. Leave it out with --drop.")
        elif selection.target is not None and copies(column, selection.target):
            messages.append(
                f"'{name}' copies the target, which makes the accuracy meaningless. "
                "Leave it out with --drop."
            )
        elif not pd.api.types.is_numeric_dtype(column) and column.nunique() > MAX_CATEGORIES:
            messages.append(
                f"'{name}' has {column.nunique():,} different values. At most {MAX_CATEGORIES} are "
                f"used as categories, and only those that {MIN_PEOPLE} people share. If they are "
                "numbers, pass --numeric."
            )
    return messages


def geometry_columns(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Returns the input columns for a fit without a target, which preserves their geometry.

    If the table holds one embedding beside other columns, that is the embedding alone. Otherwise a
    column of ids is refused: with no target, nothing would teach the encoder to ignore it.
    """
    names = embedding_among(frame)
    others = [name for name in frame.columns if name not in names] if names else []
    if names and others:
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
