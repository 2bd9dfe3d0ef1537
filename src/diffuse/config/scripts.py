"""Finds config and sweep files, runs them, and reports their errors by the user's own line."""

import contextlib
import dataclasses
import importlib.util
import pathlib
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Self

from diffuse.errors import UserError, suggest
from diffuse.runs import modules

_PACKAGE = pathlib.Path(__file__).parents[1]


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
        """Executes the file. Modules beside it become importable, as they are for a script."""
        spec = importlib.util.spec_from_file_location(f"_diffuse_{self.path.stem}", self.path)
        if spec is None or spec.loader is None:
            raise UserError(f"{self.path} is not a Python file. Give one that ends in .py.")
        is_shipped = any(self.path.is_relative_to(shipped_folder(k)) for k in ("configs", "sweeps"))
        if not is_shipped:
            modules.add_folder(str(self.path.parent))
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
            cause = str(error) if isinstance(error, UserError) else brief(error)
            if isinstance(error, SyntaxError):
                lines = [(error.lineno, error.text)] if error.lineno else []
                cause = f"SyntaxError: {error.msg}"
            place = f"{self.path}:{lines[-1][0]}" if lines else str(self.path)
            code = f"\n    {(lines[-1][1] or '').strip()}" if lines else ""
            raise UserError(f"{place}: {cause}{code}") from error


def brief(error: BaseException) -> str:
    """Returns an error's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
