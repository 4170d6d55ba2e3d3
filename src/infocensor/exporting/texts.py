"""Text handling for an exported client: a backbone's tokeniser, and patterns for categories."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from infocensor.data.backbone import Backbone
from infocensor.data.pretrained import NO_TOKEN, TextNetwork
from infocensor.support.errors import InputError

# No character decomposes into more characters than this, except a few ligatures of whole phrases.
_MAX_DECOMPOSED_LENGTH = 6

# Texts for the port check. The last is longer than most models read, to check truncation too.
EXAMPLES = ("A short text.", "Ünïcödé, CAPITALS and 12.5 digits!", "?", "one more word " * 200)


def _decomposed(text: str) -> str:
    """Returns the text in the form in which categories are compared: case-folded and decomposed."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text).casefold())


@cache
def _spellings() -> dict[str, list[str]]:
    """Maps each decomposed text to the characters that `label_keys` treats as equal to it.

    Only Unicode's Basic Multilingual Plane is covered.
    """
    characters_by_text = defaultdict(list)
    for character in map(chr, [*range(0xD800), *range(0xE000, 0x10000)]):
        characters_by_text[" " if character.isspace() else _decomposed(character)].append(character)
    return dict(characters_by_text)


def _one_of(piece: str) -> str:
    """Returns a character class of all the characters that decompose into `piece`."""
    characters = _spellings().get(piece, [piece])
    listed = "".join(f"\\{c}" if c in "\\]^[-" else c for c in characters)
    return f"[{listed}]+" if piece == " " else f"[{listed}]"


def _pattern(text: str) -> str:
    """Returns a regular expression for every spelling of a decomposed text.

    It splits the text in half. The middle lies either between two characters of a spelling, or
    inside one that decomposes into several, such as ß or ö.
    """
    if len(text) < 2:
        return _one_of(text) if text else ""
    middle = len(text) // 2
    ways = [_pattern(text[:middle]) + _pattern(text[middle:])]
    for start in range(max(0, middle - _MAX_DECOMPOSED_LENGTH), middle):
        for end in range(middle + 1, min(len(text), start + _MAX_DECOMPOSED_LENGTH) + 1):
            if text[start:end] in _spellings():
                ways.append(
                    _pattern(text[:start]) + _one_of(text[start:end]) + _pattern(text[end:])
                )
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"


def category_pattern(key: str) -> str:
    """Returns a regular expression that matches the cells whose `label_keys` is `key`."""
    margin = f"(?:{_one_of(' ')})?"
    zeros = "(?:[.,]0{1,2})?" if re.fullmatch(r"[+-]?\d+", key) else ""
    return f"{margin}{_pattern(_decomposed(key))}{zeros}{margin}"


class Tokeniser:
    """A standalone copy of a text backbone's tokeniser, with its prompt, truncation and padding."""

    def __init__(self, backbone: Backbone) -> None:
        from tokenizers import Tokenizer

        network = backbone.network()
        assert isinstance(network, TextNetwork)
        model = network.model
        if (tokenizer := getattr(model.tokenizer, "backend_tokenizer", None)) is None:
            raise InputError(f"{backbone.name} has no tokenizer that can be exported.")
        self.tokenizer: Any = Tokenizer.from_str(tokenizer.to_str())
        self.tokenizer.enable_truncation(model.max_seq_length)
        self.tokenizer.enable_padding(pad_id=0)
        self.prompt: str = network.prompt_text(backbone.prompt)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's token ids, padded with NO_TOKEN, as the exported client.py does."""
        encodings = self.tokenizer.encode_batch([self.prompt + text.strip() for text in texts])
        return [
            [
                token if real else NO_TOKEN
                for token, real in zip(encoding.ids, encoding.attention_mask, strict=True)
            ]
            for encoding in encodings
        ]
