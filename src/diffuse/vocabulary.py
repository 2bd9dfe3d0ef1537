"""Text to tokens and back: by a string of characters, or by the JSON of a tokenizer."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from diffuse.errors import UserError

_TEXTS_AT_ONCE = 64


def size(characters: str, tokenizer: str | None) -> int:
    return max(_opened(tokenizer).get_vocab().values()) + 1 if tokenizer else len(characters)


def encode(
    texts: Sequence[str], characters: str, tokenizer: str | None, name: str
) -> list[np.ndarray]:
    if tokenizer:
        batches = (texts[n : n + _TEXTS_AT_ONCE] for n in range(0, len(texts), _TEXTS_AT_ONCE))
        return [row for batch in batches for row in _tokenized(batch, _opened(tokenizer), name)]
    places = np.full(0x110000, -1, np.int32)
    places[_code_points(characters)] = np.arange(len(characters))
    tokens = places[_code_points(joined := "".join(texts))]
    if (tokens < 0).any():
        _refuse(name, joined[tokens.argmin()])
    edges = itertools.accumulate(map(len, texts), initial=0)
    return [tokens[start:stop] for start, stop in itertools.pairwise(edges)]


def decode(tokens: list[int], characters: str, tokenizer: str | None) -> str:
    if tokenizer:
        return _opened(tokenizer).decode(tokens, skip_special_tokens=False)
    return "".join(characters[token] for token in tokens)


def numbers(text: str, name: str) -> np.ndarray:
    try:
        return np.array(text.replace(",", " ").split(), float)
    except ValueError:
        raise UserError(
            f"{name} is text, and these tokens stand for none. Give their numbers, as in 3 1 4."
        ) from None


def _tokenized(texts: Sequence[str], tokenizer: Any, name: str) -> list[np.ndarray]:
    try:
        found = tokenizer.encode_batch(list(texts), add_special_tokens=False)
    except Exception as error:  # The library raises no narrower type.
        raise UserError(f"The tokenizer cannot read {name} ({error}). Choose another.") from error
    unknown = _unknown_token(tokenizer)
    for text, each in zip(texts, found, strict=True):
        for token, (start, stop) in zip(each.ids, each.offsets, strict=True):
            if token == unknown and text[start:stop] != tokenizer.id_to_token(token):
                _refuse(name, text[start:stop])
    return [np.array(each.ids, np.int32) for each in found]


@functools.lru_cache(4)
def _unknown_token(tokenizer: Any) -> int | None:
    model = json.loads(tokenizer.to_str())["model"]
    return model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))


def _refuse(name: str, symbol: str) -> NoReturn:
    raise UserError(
        f"{name} holds {symbol[:40]!r}, which is outside the vocabulary. Remove or replace it."
    )


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


@functools.lru_cache(4)
def _opened(tokenizer: str) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_str(tokenizer)
