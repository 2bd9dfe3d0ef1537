"""Data sets that are generated on demand, each example from a seed and its index."""

import dataclasses
import math
import os
from typing import Any, TypeVar

import numpy as np

from diffuse import kinds
from diffuse.data import splits
from diffuse.data.query import Query
from diffuse.errors import UserError, suggest
from diffuse.utils.progress import say

Options = TypeVar("Options", bound=Any)


def parse_options(
    query: Query,
    defaults: Options,
    held_out: str,
    held_out_count: int,
    kind: str | None = "images",
    **highest: int,
) -> tuple[Options, str]:
    """Reads `NAME:SWITCH,OPTION=NUMBER` into a dataclass with a `count`. Also returns the split."""
    if kind and (
        len(query.kind.axes) != len(kinds.BY_NAME[kind].axes)
        or (kind == "images") != query.is_image
        or (kind == "tokens") != query.is_tokens
    ):
        config = "dit" if kind == "images" else kind
        raise UserError(
            f"{query.name} holds only {kind}, and an example must be {query.axes}. Give other "
            f"data, or use --cfg={config} (--kind={kind} in a command)."
        )
    spec, chosen = query.name, dataclasses.asdict(defaults)
    data, _, listed = spec.partition(":")
    subject = data.replace("_", " ")
    for item in filter(None, listed.split(",")):
        name, has_value, text = item.strip().partition("=")
        if name not in chosen:
            hint = suggest(name, chosen)
            raise UserError(f"{subject.capitalize()} have no option {name!r}. {hint}")
        if isinstance(chosen[name], bool):
            if has_value:
                raise UserError(f"{name} takes no value. Write {data}:{name}, or leave it out.")
            chosen[name] = True
        elif isinstance(chosen[name], float):
            try:
                chosen[name] = float(text)
            except ValueError:
                chosen[name] = math.nan
            if not 1e-9 <= chosen[name] <= 1e9:
                raise UserError(f"In {spec}, set {name} to a number from 1e-9 to 1e9.")
        else:
            low, high = int(name != "seed"), highest.get(name, 10**9)
            if not text.isdecimal() or not low <= int(text) <= high:
                raise UserError(f"In {spec}, set {name} to a whole number from {low} to {high:,}.")
            chosen[name] = int(text)
    if (split := splits.choose(["train", held_out], query)) != "train":
        chosen["count"] = held_out_count
    elif os.path.isdir(spec):
        say(f"note: {spec} means generated {subject}. For the folder of that name, write ./{spec}.")
    return dataclasses.replace(defaults, **chosen), split


def random_state(seed: int, split: str, *keys: int) -> np.random.RandomState:
    """NumPy promises the same samples in every release only from `RandomState`."""
    return np.random.RandomState(np.random.PCG64([seed, int(split != "train"), *keys]))
