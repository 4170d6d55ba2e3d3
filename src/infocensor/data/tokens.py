"""Tokenising texts, and mapping tokens to ids. No other module uses torchtext."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from html.parser import HTMLParser

import emoji

from infocensor.data.dataset import SPECIALS, UNKNOWN

LINK, MENTION, HASHTAG = "<link>", "<mention>", "<hashtag>"

_PLAIN_FORMS = (
    (re.compile(r"(https?://|www\.|pic\.twitter\.com/)\S+", re.IGNORECASE), LINK),
    (re.compile(r"(?<!\w)@\w+"), MENTION),
    (re.compile(r"(?<![\w&])#\w+"), HASHTAG),
)
# Downloads often end a document in the middle of an emoji's <img> tag.
_CUT_TAG = re.compile(r"<(img|a|span)\b[^>]*$")


def build_vocabulary(
    documents: Sequence[Sequence[str]], people: Iterable[int], min_count: int, min_people: int
) -> tuple[str, ...]:
    """Returns the two special tokens, followed by the words from commonest to rarest.

    A word is kept only if it occurs `min_count` times, in the texts of `min_people` people.
    """
    from torchtext.vocab import Vocab  # Slow to import, and only text needs it.

    counts = Counter(token for document in documents for token in document)
    uses = {(t, person) for text, person in zip(documents, people, strict=True) for t in text}
    writers = Counter(token for token, _ in uses)
    shared = Counter({token: n for token, n in counts.items() if writers[token] >= min_people})
    return tuple(Vocab(shared, min_freq=min_count, specials=SPECIALS).itos)


def token_ids(documents: Iterable[Sequence[str]], vocabulary: Sequence[str]) -> list[list[int]]:
    """Returns each document's token ids, with UNKNOWN for a token outside the vocabulary."""
    # Padding is left out of the table, so that typing "<pad>" cannot produce it.
    ids = {token: position for position, token in enumerate(vocabulary) if position}
    return [[ids.get(token, UNKNOWN) for token in document] for document in documents]


class _TweetText(HTMLParser):
    """Extracts the text from HTML, with each anchor replaced by a placeholder for its kind."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.in_anchor = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            style = dict(attrs).get("class") or ""
            if "atreply" in style:
                kind = MENTION
            elif "tag" in style:
                kind = HASHTAG
            else:
                kind = LINK
            self.parts.append(f" {kind} ")
            self.in_anchor = True
        elif tag in ("br", "p", "div", "img"):
            self.parts.append(" ")

    def handle_endtag(self, tag: str) -> None:
        self.in_anchor = self.in_anchor and tag != "a"

    def handle_data(self, data: str) -> None:
        if not self.in_anchor:
            self.parts.append(data)


@cache
def _tokenizer() -> Callable[[str], list[str]]:
    from nltk.tokenize import TweetTokenizer  # Slow to import, and only text needs it.

    tokenize: Callable[[str], list[str]] = TweetTokenizer(preserve_case=False).tokenize
    return tokenize


def tokenize_tweet(document: str) -> list[str]:
    """Returns the lower-case tokens of a text, which may be HTML.

    Emoji are dropped. Links, mentions and hashtags are each replaced by a placeholder.
    """
    parser = _TweetText()
    # The escape keeps html.parser from raising on a "<![" that somebody typed.
    parser.feed(_CUT_TAG.sub("", document).replace("<![", "&lt;!["))
    parser.close()
    text = "".join(parser.parts)
    if not text.isascii():
        text = emoji.replace_emoji(text, " ")
    for pattern, placeholder in _PLAIN_FORMS:
        text = pattern.sub(f" {placeholder} ", text)
    return _tokenizer()(text)
