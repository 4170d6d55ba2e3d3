"""From a tweet, as HTML or plain text, to its tokens."""

import re
from collections.abc import Callable
from functools import cache
from html.parser import HTMLParser

import emoji

LINK, MENTION, HASHTAG = "<link>", "<mention>", "<hashtag>"

_PLAIN_FORMS = (
    (re.compile(r"(https?://|www\.|pic\.twitter\.com/)\S+", re.IGNORECASE), LINK),
    (re.compile(r"(?<!\w)@\w+"), MENTION),
    (re.compile(r"(?<![\w&])#\w+"), HASHTAG),
)
# Downloads often end a document in the middle of an emoji's <img> tag.
_CUT_TAG = re.compile(r"<(img|a|span)\b[^>]*$")


class _TweetText(HTMLParser):
    """Keeps the text, with each anchor replaced by a word that stands for its kind."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.in_anchor = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            style = dict(attrs).get("class") or ""
            kind = MENTION if "atreply" in style else HASHTAG if "tag" in style else LINK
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
