"""Sets config fields by path, and refuses the ones that nothing would read."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from kauldron import konfig, kontext

from diffuse.config.changes import as_config
from diffuse.config.fields import CONSTRUCTOR
from diffuse.errors import UserError, suggest

Place = tuple[str | int, ...]
# Mappings whose keys are the user's to choose.
_OPEN = {"evals", "averages", "schedules", "train_losses", "train_metrics", "train_summaries"}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class Typed(str):
    """Text from the command line. The field that receives it decides what it means."""


def apply_overrides(cfg: konfig.ConfigDict, overrides: Mapping[str, Any]) -> None:
    for given, value in overrides.items():
        path = given.removeprefix("cfg.")
        for parts in _expand(cfg, path):
            _assign(cfg, parts, as_config(value), path)


def _expand(cfg: konfig.ConfigDict, path: str) -> list[Place]:
    """Returns the places that a path names. `*` stands for one level, and `**` for any number."""
    try:
        parts = kontext.GlobPath.from_str(path).parts
    except Exception as error:  # The parser's errors share no base class of Kauldron's.
        raise UserError(f"{path!r} is not a field path. Write it as a.b or a.b[0].") from error
    if "*" not in path:
        return [tuple(parts)]
    pattern = [getattr(part, "value", part) for part in parts]
    places = [place for place, _ in nodes(cfg)]
    if matches := [place for place in places if _matches(pattern, place)]:
        return matches
    names = {str(place[-1]) for place in places}
    raise UserError(f"{path} matches no field of the config. {suggest(str(pattern[-1]), names)}")


def allow_any_type(cfg: konfig.ConfigDict) -> None:
    """Lets a field that holds 28 take (32, 48). Resolving checks the types that are read."""
    for node in (cfg, *(node for _, node in nodes(cfg))):
        if isinstance(node, konfig.ConfigDict):
            # What `ignore_type()` sets, but only while a block runs.
            vars(node)["_type_safe"] = False


def nodes(node: Any, prefix: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yields each field at any depth. A reference that cannot be computed yields its error."""
    for key in _keys(node):
        try:
            child = node[key]
        except Exception as error:
            child = error
        yield (*prefix, key), child
        yield from nodes(child, (*prefix, key))


def _keys(node: Any) -> list[Any]:
    if isinstance(node, konfig.ConfigDict):
        return [key for key in node if not str(key).startswith("__")]
    return list(range(len(node))) if isinstance(node, list | tuple) else []


def _matches(pattern: list[Any], place: Place) -> bool:
    if not pattern or not place:
        return not pattern and not place
    if pattern[0] == "**":
        return _matches(pattern[1:], place) or _matches(pattern, place[1:])
    return pattern[0] in ("*", place[0]) and _matches(pattern[1:], place[1:])


def _assign(node: Any, parts: Place, value: Any, path: str, owner: Any = None) -> Any:
    """Returns `node` with the value set below it. Only sequences are copied to do so."""
    key: Any = parts[0]
    rest = parts[1:]
    is_call = isinstance(node, konfig.ConfigDict) and CONSTRUCTOR in node
    key = str(key) if is_call else key
    known = _keys(node)
    # A constructor may take more than the config gives it. Resolving checks those names.
    may_add = not rest and isinstance(node, konfig.ConfigDict) and (is_call or owner in _OPEN)
    if key not in known and not may_add:
        hint = suggest(str(key), map(str, known)) if known else f"{owner} has no fields."
        raise UserError(f"The config has no field {key!r} on the way to {path}. {hint}")
    old = node[key] if key in known else None
    new = _assign(old, rest, value, path, key) if rest else _fit(value, old, path)
    if isinstance(node, list | tuple):
        return type(node)([*node[:key], new, *node[key + 1 :]])
    if new is not old or not rest:
        try:
            with node.ignore_type():
                node[key] = new
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{path} cannot hold {value!r}. Use numbers, text, lists, dataclasses, functions "
                "defined at the top of a module, or objects imported under konfig.imports()."
            ) from error
    return node


def _fit(value: Any, old: Any, path: str) -> Any:
    """Reads typed text, and holds the value to the kind of the one that it replaces."""
    if isinstance(value, Typed):
        keeps_text = isinstance(old, str) and value != "None" and not value.startswith("{")
        value = str(value) if keeps_text else _parse(value)
    if isinstance(old, bool) and not isinstance(value, int):
        raise UserError(f"{path} is True or False, not {value!r}.")
    if isinstance(old, int | float) and not isinstance(old, bool):
        if isinstance(value, str | bool):
            raise UserError(f"{path} is a number, such as {old}, not {value!r}.")
        if isinstance(value, float) and isinstance(old, int) and value.is_integer():
            return int(value)
        if isinstance(value, int) and isinstance(old, float):
            return float(value)
    return value


def _parse(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return str(text)
