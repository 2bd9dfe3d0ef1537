"""`diffuse.load_config`: finds config and sweep files, runs them, and shows the line that fails."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.util
import inspect
import os
import pathlib
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Self

from kauldron import konfig

from diffuse.config.fields import CONSTRUCTOR
from diffuse.config.overrides import allow_any_type, apply_overrides
from diffuse.errors import UserError, brief, suggest
from diffuse.utils import files
from diffuse.utils.progress import say

_PACKAGE = pathlib.Path(__file__).parents[1]
# The configs that are being loaded, each by the one before it.
_LOADING = contextvars.ContextVar[tuple["Script", ...]]("loading", default=())
_script_folders: list[str] = []
_say_once = functools.cache(say)


def shipped_folder(kind: str) -> pathlib.Path:
    """Returns `configs` or `sweeps`: in the package once installed, else in the checkout."""
    installed = _PACKAGE / "shipped" / kind
    return installed if installed.is_dir() else _PACKAGE.parents[1] / kind


def shipped_names(kind: str) -> list[str]:
    folder = shipped_folder(kind)
    return sorted(p.relative_to(folder).with_suffix("").as_posix() for p in folder.rglob("*.py"))


@dataclasses.dataclass(frozen=True)
class Script:
    """A `FILE[:ARG]` from the command line.

    Attributes:
        name: The path below the `configs` or `sweeps` folder, or else the file's stem.
    """

    path: pathlib.Path
    name: str
    argument: str | None

    @classmethod
    def find(cls, spec: str, kind: str) -> Self:
        file, _, argument = spec.partition(":")
        given = pathlib.Path(file).expanduser()
        name = file.removeprefix(f"{kind}/").removesuffix(".py")
        if given.is_file():
            path = given.absolute()
            folders = [parent for parent in path.parents if parent.name == kind]
            name = (
                path.relative_to(folders[0] if folders else path.parent).with_suffix("").as_posix()
            )
        elif name in shipped_names(kind):
            path = shipped_folder(kind) / f"{name}.py"
        else:
            raise UserError(
                f"There is no file {file}, and no shipped {kind[:-1]} of that name. "
                + suggest(name, shipped_names(kind))
            )
        return cls(path, name, argument or None)

    def sibling(self, spec: str) -> "Script | None":
        """Finds the config that this one means by `spec`, if it lies in the same tree."""
        file, _, argument = spec.partition(":")
        name = file.removeprefix("configs/").removesuffix(".py")
        here = self.path.parent
        # In a copy of the shipped configs, `imagenet/dit.py` names others from the folder above.
        is_subfolder = here.name != "" and (shipped_folder("configs") / here.name).is_dir()
        roots = [
            here,
            *[here.parent] * is_subfolder,
            *(p for p in here.parents if p.name == "configs"),
        ]
        for path in (root / f"{name}.py" for root in roots):
            if path.is_file() and not path.samefile(self.path):
                return Script(path, name, argument or None)
        return None

    def run(self) -> types.ModuleType:
        """Executes the file. Its folder joins `sys.path`, as a script's does."""
        spec = importlib.util.spec_from_file_location(f"_diffuse_{self.path.stem}", self.path)
        if spec is None or spec.loader is None:
            raise UserError(f"{self.path} is not a Python file. Give one that ends in .py.")
        is_shipped = any(self.path.is_relative_to(shipped_folder(k)) for k in ("configs", "sweeps"))
        if not is_shipped:
            _add_to_path(str(self.path.parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self.blamed():
            # Not through the loader, whose cached bytecode misses an edit within the same second.
            exec(compile(self.path.read_bytes(), self.path, "exec"), module.__dict__)
        return module

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns any error into a short one that shows the last line run in this file."""
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [(f.lineno, f.line) for f in frames if f.filename == str(self.path)]
            cause = brief(error)
            if isinstance(error, SyntaxError):
                lines = [(error.lineno, error.text)] if error.lineno else []
                cause = f"SyntaxError: {error.msg}"
            place = f"{self.path}:{lines[-1][0]}" if lines else str(self.path)
            code = f"\n    {(lines[-1][1] or '').strip()}" if lines else ""
            raise UserError(f"{place}: {cause}{code}") from error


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


def _add_to_path(folder: str) -> None:
    """Its modules come after installed ones, and before those of earlier scripts."""
    if folder in sys.path and folder not in _script_folders:
        return
    _script_folders[:] = [folder, *(other for other in _script_folders if other != folder)]
    sys.path[:] = [entry for entry in sys.path if entry not in _script_folders] + _script_folders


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
