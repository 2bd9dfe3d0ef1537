"""A caption, as the tokens of a frozen T5 encoder."""

import dataclasses
import os
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from diffuse.conditions.protocol import Arrays, Condition, Randoms, Survey
from diffuse.errors import UserError
from diffuse.pretrained.text import t5, text_cache
from diffuse.utils.progress import warn

BUNDLED_ENCODER = "text_encoder"
"""The subfolder of a model in which its encoder is looked for first."""
_PIN = ("sha256", "config_sha256", "revision")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Condition):
    """Users give it as `prompt`. The empty caption has no tokens, and stands for no text.

    Attributes:
        encoder: A T5's hub name or folder.
        max_tokens: Longer captions are cut to this many, the end token included.
        width, sha256, config_sha256, revision: Of the encoder. The trainer fills them in.
    """

    name, fields, inputs = "text", ("text",), ("prompt",)
    role = "context"
    # Its place may differ between machines.
    encoder: str = dataclasses.field(default="google/flan-t5-small", compare=False)
    max_tokens: int = 32
    dropout: float = 0.1
    width: int = 0
    sha256: str = ""
    config_sha256: str = dataclasses.field(default="", compare=False)
    revision: str = dataclasses.field(default="", compare=False)
    # They belong to the data, so neither `model.json` nor `dataclasses.replace` keeps them.
    stores: tuple[text_cache.Store, ...] = dataclasses.field(
        default=(), init=False, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.max_tokens, int) or not 2 <= self.max_tokens <= 4096:
            raise UserError(f"max_tokens must be from 2 to 4,096, not {self.max_tokens!r}.")

    def for_data(self, data: Survey) -> Self:
        if data.example("text") is None:
            raise UserError(f"{data.name} has no captions. Put NAME.txt beside each image.")
        folder = os.path.abspath(os.path.expanduser(self.encoder))
        encoder = folder if os.path.isdir(folder) else self.encoder
        width, stores = self.width or t5.width_of(encoder), data.token_stores
        return dataclasses.replace(self, encoder=encoder, width=width).with_stores(stores)

    def with_stores(self, stores: Iterable[text_cache.Store]) -> Self:
        """Returns a copy that looks in these before it runs the encoder."""
        copy = dataclasses.replace(self)
        object.__setattr__(copy, "stores", tuple(stores))
        return copy

    def pinned(self) -> Self:
        if self.sha256:
            return self
        pin = self._t5.pinned()
        return dataclasses.replace(self, **{key: getattr(pin, key) for key in _PIN})

    def review(self, data: Survey) -> None:
        batches = ([text for own in batch for text in own] for batch in data.batches("text"))
        self._warn_of_losses(batches, "captions", "Raise max_tokens to keep them whole.")
        if self.stores:
            text_cache.warn_of_misfit(self.stores, self.opened(), self.max_tokens)

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        pairs = zip(batch["text"], randoms, strict=True)
        chosen = [own[random.integers(len(own))] if len(own) else "" for own, random in pairs]
        return {"prompt": np.array(chosen, object)}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return ()

    def encoded_shape(self) -> tuple[int, ...]:
        return self.max_tokens, self.width + 1

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        self._warn_of_losses([values.tolist()], "prompts", "Shorten them.")
        return values

    def check_length(self, prompts: Iterable[str]) -> None:
        """Refuses a prompt whose end the model would not read."""
        texts = self.tidied(prompts)
        tokenized = self.opened().tokenize(texts, self.max_tokens)
        for text, found in zip(texts, tokenized, strict=False):
            if found.is_cut:
                raise UserError(
                    f"The prompt {text[:60]!r} is longer than the model's {self.max_tokens} "
                    "tokens. Shorten it, or pass --cut_prompts (cut_prompts=True in Python)."
                )

    def encode(self, given: Arrays) -> np.ndarray:
        """The last channel marks the tokens that are not padding."""
        texts = self.tidied(given["prompt"])
        rows = [row for row, text in enumerate(texts) if text]
        encoded = np.zeros((len(texts), *self.encoded_shape()), np.float32)
        for row, tokens in zip(rows, self.tokens([texts[row] for row in rows]), strict=True):
            encoded[row, : len(tokens), :-1], encoded[row, : len(tokens), -1] = tokens, 1
        return encoded

    def opened(self) -> t5.Encoder:
        """Returns the encoder, if it is the one that the model was trained with."""
        try:
            return self._t5.opened()
        except UserError as error:
            if not self.sha256:
                raise
            raise UserError(
                f"{error} The model's text encoder may also be copied into its folder, as "
                f"{BUNDLED_ENCODER}/."
            ) from error

    @property
    def _t5(self) -> t5.T5:
        return t5.T5(self.encoder, **{key: getattr(self, key) for key in _PIN})

    @staticmethod
    def tidied(texts: Iterable[str]) -> list[str]:
        """Spaces at the ends, and the two spellings of an accent, would change the tokens."""
        return [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]

    def tokens(self, texts: Sequence[str], *, cache: bool = True) -> list[np.ndarray]:
        """Returns an array of (tokens, width) for each tidied text."""
        return text_cache.encoded(self.opened(), texts, self.max_tokens, self.stores, cache=cache)

    def _warn_of_losses(self, batches: Iterable[list[str]], noun: str, remedy: str) -> None:
        encoder, total, cut, puzzling, unknown = self.opened(), 0, 0, 0, 0
        first_cut, examples = "", dict[str, None]()
        for texts in map(self.tidied, batches):
            for text, found in zip(texts, encoder.tokenize(texts, self.max_tokens), strict=True):
                total, cut = total + 1, cut + found.is_cut
                puzzling, unknown = puzzling + bool(found.unknown), unknown + len(found.unknown)
                first_cut = first_cut or text * found.is_cut
                examples |= dict.fromkeys(found.unknown if len(examples) < 5 else ())
        if cut:
            warn(
                f"{cut:,} of {total:,} {noun} are cut at {self.max_tokens} tokens, such "
                f"as {first_cut[:60]!r}. {remedy}"
            )
        if unknown:
            listed = ", ".join(repr(text[:12]) for text in list(examples)[:5])
            warn(
                f"{puzzling:,} of {total:,} {noun} hold {unknown:,} tokens that "
                f"{self.encoder} does not know, such as {listed}. It reads them all alike."
            )
