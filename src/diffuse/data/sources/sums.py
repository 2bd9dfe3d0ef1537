"""Sums such as `372+845=1217`, which a rule can check."""

import dataclasses
import re

import numpy as np

from diffuse.data.dataset import Dataset
from diffuse.data.query import Query
from diffuse.data.readers import text_files
from diffuse.data.sources import parse_options, random_state

_PAIRS, _HELD_OUT_COUNT = 1000**2, 2000


@dataclasses.dataclass(frozen=True)
class _Options:
    """With `labels`, the class says whether the sum is below 1000."""

    count: int = 100_000
    seed: int = 0
    labels: bool = False


def is_right(text: str) -> bool:
    found = re.fullmatch(r"(\d{3})\+(\d{3})=(\d{4})", text)
    return bool(found and int(found[1]) + int(found[2]) == int(found[3]))


def open_sums(query: Query) -> Dataset:
    """No held-out sum is among those that train."""
    most = _PAIRS - _HELD_OUT_COUNT
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT, "tokens", count=most)
    order = random_state(options.seed, "train").permutation(_PAIRS)
    pairs = order[: options.count] if split == "train" else order[-options.count :]
    texts: dict[str, list[str]] = {}
    for a, b in np.stack(np.divmod(pairs, 1000), axis=1).tolist():
        name = ("small", "large")[a + b >= 1000] if options.labels else query.name
        texts.setdefault(name, []).append(f"{a:03}+{b:03}={a + b:04}")
    kind = query.kind
    if not kind.vocabulary_size:
        characters = "" if getattr(kind, "is_text", False) else "+0123456789="
        kind = dataclasses.replace(kind, characters=characters, by_line=True)  # type: ignore[type-var]
    return text_files.to_dataset(
        {name: "\n".join(lines) for name, lines in texts.items()},
        {"labels": list(texts)} if options.labels else {},
        dataclasses.replace(query, kind=kind, split="train"),
    )
