"""`diffuse.load_config`."""

import contextvars
import functools
import inspect
import os
from collections.abc import Mapping

from kauldron import konfig

from diffuse.config.objects import CONSTRUCTOR
from diffuse.config.overrides import allow_any_type, apply_overrides
from diffuse.config.scripts import Script, shipped_folder, shipped_names
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

# The configs that are being loaded, each by the one before it.
_LOADING: contextvars.ContextVar[tuple[Script, ...]] = contextvars.ContextVar("loading", default=())
_say_once = functools.cache(say)


def load_config(
    spec: str | os.PathLike[str], overrides: Mapping[str, object] | None = None
) -> konfig.ConfigDict:
    """Returns a config, not yet resolved. `konfig.resolve` turns it into a trainer.

    Args:
        spec: `FILE[:ARG]`, or the name of a shipped config. Within a config, a file of that name
            beside it comes first.
        overrides: Values by path, such as `{"aux.batch_size": 8}`.
    """
    outer = _LOADING.get()
    script = _find(os.fspath(spec), outer)
    earlier = _LOADING.set((*outer, script))
    try:
        cfg = _run(script)
    finally:
        _LOADING.reset(earlier)
    allow_any_type(cfg)
    if not outer:  # A config must not lend its run folder to one that builds on it.
        argument = f"-{script.argument.replace('/', '_')}" if script.argument else ""
        cfg.workdir = cfg.get("workdir") or f"runs/{script.name}{argument}"
    apply_overrides(cfg, overrides or {})
    return cfg


def _find(spec: str, outer: tuple[Script, ...]) -> Script:
    sibling = outer[-1].sibling(spec) if outer else None
    if sibling is None or sibling.path in (script.path for script in outer):
        return Script.find(spec, "configs")
    shipped = shipped_folder("configs") / f"{sibling.name}.py"
    if sibling.name in shipped_names("configs") and not sibling.path.samefile(shipped):
        _say_once(
            f"note: {outer[-1].path.name} builds on {files.shortened(sibling.path)}, and not on "
            f"the shipped {sibling.name}."
        )
    return sibling


def _run(script: Script) -> konfig.ConfigDict:
    get_config = getattr(script.run(), "get_config", None)
    if not callable(get_config):
        raise UserError(f"{script.path} has no get_config(). Define one that returns the config.")
    arguments = () if script.argument is None else (script.argument,)
    if arguments and not inspect.signature(get_config).parameters:
        raise UserError(f"{script.path} takes no argument. Remove `:{script.argument}`.")
    with script.blamed():
        cfg = get_config(*arguments)
    if not isinstance(cfg, konfig.ConfigDict) or CONSTRUCTOR not in cfg:
        raise UserError(
            f"get_config() in {script.path} returned {type(cfg).__name__}. Return a "
            "`training.Trainer()` that was imported under `konfig.imports(lazy=True)`."
        )
    return cfg
