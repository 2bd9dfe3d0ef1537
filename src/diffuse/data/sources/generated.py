"""What the generated data sets share: options after the name, and a held-out split."""

import math
import os
from collections.abc import Mapping
from typing import Any

from diffuse.data import splits
from diffuse.data.dataset import Query
from diffuse.errors import UserError, suggest
from diffuse.utils.progress import say


def choose_split(query: Query, held_out: str, what: str) -> str:
    split, spec = splits.choose(["train", held_out], query), query.name
    if split == "train" and os.path.isdir(spec):
        say(f"note: {spec} means generated {what}. For the folder of that name, write ./{spec}.")
    return split


def parse_options(
    spec: str, defaults: Mapping[str, bool | int | float], **highest: int
) -> dict[str, Any]:
    """Reads `NAME:SWITCH,OPTION=NUMBER`. Each option has the type of its default."""
    data, _, listed = spec.partition(":")
    chosen: dict[str, Any] = {}
    for item in filter(None, listed.split(",")):
        name, has_value, text = item.strip().partition("=")
        if name not in defaults:
            subject = data.replace("_", " ").capitalize()
            raise UserError(f"{subject} have no option {name!r}. {suggest(name, defaults)}")
        if isinstance(defaults[name], bool):
            if has_value:
                raise UserError(f"{name} takes no value. Write {data}:{name}, or leave it out.")
            chosen[name] = True
        elif isinstance(defaults[name], float):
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
    return chosen
