"""The vocabulary. The only module that uses torchtext; its result is stored as plain data."""

from collections import Counter
from collections.abc import Iterable, Sequence

SPECIALS = ["<pad>", "<unk>"]
PADDING, UNKNOWN = 0, 1


def build_vocabulary(
    documents: Sequence[Sequence[str]], people: Iterable[int], min_count: int, min_people: int
) -> tuple[str, ...]:
    """The two special tokens, then the words from commonest to rarest."""
    from torchtext.vocab import Vocab  # Slow to import, and only text needs it.

    counts = Counter(token for document in documents for token in document)
    uses = {(t, person) for text, person in zip(documents, people, strict=True) for t in text}
    writers = Counter(token for token, _ in uses)
    shared = Counter({token: n for token, n in counts.items() if writers[token] >= min_people})
    return tuple(Vocab(shared, min_freq=min_count, specials=SPECIALS).itos)


def token_ids(documents: Iterable[Sequence[str]], vocabulary: Sequence[str]) -> list[list[int]]:
    # Padding is left out of the table, so that typing "<pad>" cannot produce it.
    ids = {token: position for position, token in enumerate(vocabulary) if position}
    return [[ids.get(token, UNKNOWN) for token in document] for document in documents]
