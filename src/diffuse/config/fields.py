"""Config values, in konfig's JSON form, as text and as flat fields. It needs no Kauldron."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

from diffuse.utils.trees import Json

CONSTRUCTOR, CONSTANT = "__qualname__", "__const__"
"""The keys that hold the import path of a call, and of an object that is only named."""
# Fields that differ between two commands on the same experiment.
OF_THE_COMMAND = ("workdir", "accept_changes", "stop_after_steps", "checkpointer.create")


def shown(value: object) -> str:
    """Returns a value as text, and a config object as the call that made it."""
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    if not isinstance(value, dict):
        return str(value)
    if CONSTANT in value:
        return _last_name(value[CONSTANT])
    parts = ", ".join(
        shown(item) if key.isdigit() and CONSTRUCTOR in value else f"{key}={shown(item)}"
        for key, item in value.items()
        if not key.startswith("__")
    )
    return f"{_last_name(value[CONSTRUCTOR])}({parts})" if CONSTRUCTOR in value else f"{{{parts}}}"


def printable(text: str) -> str:
    """Spells out line breaks and control characters, which a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, length: int = 80) -> str:
    """Leaves out the middle, since paths and lists often differ only at their ends."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def shortened_apart(texts: Sequence[str], length: int = 80) -> list[str]:
    """Shortens them only as far as those that differ still do."""
    while len({shortened(text, length) for text in texts}) < len(set(texts)):
        length *= 2
    return [shortened(text, length) for text in texts]


def formatted(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def flattened(node: Json, prefix: str = "") -> Json:
    """Returns a config's leaves by path. An object's own path holds the name of its class."""
    fields = {prefix: _last_name(node[CONSTRUCTOR])} if prefix and CONSTRUCTOR in node else {}
    for key, value in node.items():
        path = f"{prefix}.{key}" if prefix else key
        if isinstance(value, dict) and CONSTANT not in value:
            fields |= flattened(value, path)
        elif not key.startswith("__"):
            fields[path] = value
    return fields


def experiment_fields(config: Json) -> Json:
    return {path: v for path, v in flattened(config).items() if path not in OF_THE_COMMAND}


def all_keys(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    """Returns every key once, in the order first seen."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _last_name(import_path: str) -> str:
    return re.split("[:.]", import_path)[-1]
