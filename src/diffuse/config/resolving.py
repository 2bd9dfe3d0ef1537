"""Resolves a config, with a short message for each way in which that can fail."""

import importlib
import inspect
import linecache
import re
import types
import typing
from collections.abc import Iterator
from typing import Any

from kauldron import konfig

from diffuse.config.changes import signature
from diffuse.config.fields import CONSTANT, CONSTRUCTOR
from diffuse.config.overrides import nodes
from diffuse.errors import UserError, suggest
from diffuse.runs import modules

# What a config's value may be, for the annotations that can be checked before resolving.
_ACCEPTED: dict[Any, tuple[type, ...]] = {
    int: (int,),
    float: (int, float),
    bool: (bool, int),
    str: (str,),
    tuple: (tuple, list),
    types.NoneType: (types.NoneType,),
}
# How Kauldron's trainer annotates its parts, which cannot be given as a number or text.
_KAULDRON_PARTS = (
    "nn.Module",
    "optax.GradientTransformation",
    "checkpoints.InitTransform",
    "export.ModelExporter",
    "rngs_lib.RngStreams",
    "sharding_utils.ShardingStrategy",
)


def resolve(cfg: konfig.ConfigDict) -> object:
    calls = (node for _, node in nodes(cfg) if isinstance(node, konfig.ConfigDict))
    named = [call[key] for call in calls for key in (CONSTRUCTOR, CONSTANT) if key in call]
    with modules.up_to_date(named):
        for path, call in _calls(cfg, "cfg"):
            _check_call(path, call)
        try:
            return konfig.resolve(cfg)
        except Exception as error:
            raise UserError(_first_cause(error)) from error


def _calls(node: Any, path: str) -> Iterator[tuple[str, konfig.ConfigDict]]:
    if isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from _calls(item, f"{path}[{index}]")
    elif isinstance(node, konfig.ConfigDict):
        unresolved = ()
        if CONSTRUCTOR in node:
            yield path, node
            unresolved = getattr(_constructor(node), "__konfig_resolve_exclude_fields__", ())
        for key in node:
            try:
                child = None if key in unresolved else node[key]
            except Exception as error:
                raise UserError(
                    f"{path}.{key} refers to a value that cannot be computed "
                    f"({str(error).splitlines()[0]}).{_origin(node)}"
                ) from error
            yield from _calls(child, f"{path}.{key}")


def _constructor(call: konfig.ConfigDict) -> Any:
    module_name, _, attributes = call[CONSTRUCTOR].partition(":")
    if not attributes:
        module_name, _, attributes = module_name.rpartition(".")
    try:
        found = importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(f"{error}. Install it, or correct the import.{_origin(call)}") from error
    except SyntaxError as error:
        raise UserError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from error
    for name in attributes.split("."):
        if not hasattr(found, name):
            hint = suggest(name, getattr(found, "__all__", [n for n in dir(found) if n[0] != "_"]))
            raise UserError(f"{module_name} has no {name!r}. {hint}{_origin(call)}")
        found = getattr(found, name)
    return found


def _check_call(path: str, call: konfig.ConfigDict) -> None:
    constructor = _constructor(call)
    parameters, hints = _signature(constructor)
    if path == "cfg" and "model" in parameters and "model" not in call:
        raise UserError("The config has no model. Set cfg.model, as configs/flow.py does.")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in call:
        if name.startswith("__") or name.isdigit() or not parameters:
            continue
        if name not in parameters and not takes_any:
            hint = suggest(name, (known for known in parameters if not known.startswith("_")))
            raise UserError(f"Nothing reads {path}.{name}. {hint}{_origin(call)}")
        try:
            value = call[name]
        except Exception:
            continue  # `_calls` reports the broken reference.
        if name in hints and not _fits(value, hints[name]):
            kind = getattr(hints[name], "__name__", None) or hints[name]
            raise UserError(f"{path}.{name} must be {kind}, not {value!r}.{_origin(call)}")


def _signature(constructor: Any) -> tuple[dict[str, inspect.Parameter], dict[str, Any]]:
    parameters = signature(constructor)
    hints = {name: parameter.annotation for name, parameter in parameters.items()}
    # Kauldron's annotations are text, and its trainer's plain ones are worth checking too.
    plain = {"int": int, "Optional[int]": int | None}
    return parameters, {n: plain.get(h, h) if isinstance(h, str) else h for n, h in hints.items()}


def _fits(value: Any, hint: Any) -> bool:
    if isinstance(value, konfig.ConfigDict | dict):
        return True  # What it resolves to is not known yet.
    if hint in _KAULDRON_PARTS:
        return not isinstance(value, str | int | float)
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in typing.get_args(hint))
    kind = typing.get_origin(hint) or hint
    if isinstance(kind, type) and kind.__module__.startswith(("diffuse.", "flax.")):
        return False  # A building block cannot be given as a number or text.
    return isinstance(value, _ACCEPTED.get(kind, (object,)))


def _origin(call: konfig.ConfigDict) -> str:
    """Returns the line of the config that made this call, if a config did."""
    frames = call._frame.as_traceback()
    place = ""
    while frames:
        scope, line = frames.tb_frame.f_globals, frames.tb_lineno
        if scope.get("__name__", "").startswith("_diffuse_"):
            file = scope["__file__"]
            linecache.checkcache(file)
            place = f"\n  {file}:{line}: {linecache.getline(file, line).strip()}"
        frames = frames.tb_next
    return place


def _first_cause(error: BaseException) -> str:
    """Strips the whole config, which konfig puts in front of a constructor's own message."""
    text = str(error)
    fields = [line[4:-2] for line in text.splitlines() if line.startswith("In '")]
    message = text.rpartition("=" * 70 + "\n")[2]
    message = re.sub(r"^Error resolving the config:\n(In .*:\n)*", "", message).strip()
    if isinstance(error, UserError):
        return message
    return f"cfg.{'.'.join(fields)} cannot be built. {type(error).__name__}: {message}"
