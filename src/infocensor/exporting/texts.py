"""How an exported client turns a text into the tokens that its backbone takes."""

from collections.abc import Sequence
from typing import Any

from infocensor.data.backbone import Backbone
from infocensor.data.pretrained import NO_TOKEN, TextNetwork
from infocensor.support.errors import InputError

# The last is longer than most models read, so that cutting it is checked too.
EXAMPLES = ("A short text.", "Ünïcödé, CAPITALS and 12.5 digits!", "", "one more word " * 200)


class Tokeniser:
    def __init__(self, backbone: Backbone) -> None:
        from tokenizers import Tokenizer

        network = backbone.network()
        assert isinstance(network, TextNetwork)
        model = network.model
        if (own := getattr(model.tokenizer, "backend_tokenizer", None)) is None:
            raise InputError(f"{backbone.name} has no tokenizer that can be exported.")
        self.tokenizer: Any = Tokenizer.from_str(own.to_str())
        self.tokenizer.enable_truncation(model.max_seq_length)
        self.tokenizer.enable_padding(pad_id=0)
        self.prompt: str = model.prompts.get(model.default_prompt_name) or ""

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """As client.py does it."""
        found = self.tokenizer.encode_batch([self.prompt + text.strip() for text in texts])
        return [
            [
                token if real else NO_TOKEN
                for token, real in zip(own.ids, own.attention_mask, strict=True)
            ]
            for own in found
        ]
