"""What a notebook or a script defines. It cannot be imported again, but an edit can be noticed."""

import ast
import contextlib
import dis
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from types import CodeType

import numpy as np

FILENAME = "__main__.txt"


def definitions(import_paths: Iterable[str]) -> str:
    """Returns the text of the named classes and functions, and of the globals that they use."""
    scope = vars(sys.modules["__main__"])
    waiting = [re.split("[:.]", path)[1] for path in import_paths if path.startswith("__main__:")]
    found: dict[str, str] = {}
    while waiting:
        if (name := waiting.pop()) in found or name not in scope:
            continue
        members = {name: scope[name]}
        if inspect.isclass(value := scope[name]) and value.__module__ == "__main__":
            members = dict(vars(value))
            waiting += [base.__name__ for base in value.__bases__]
        found[name] = "".join(_text(key, member, waiting) for key, member in members.items())
    return "".join(f"# {name}\n{text}\n" for name, text in sorted(found.items()) if text)


def _text(name: str, value: object, used: list[str]) -> str:
    if inspect.isfunction(value) and (function := inspect.unwrap(value)).__module__ == "__main__":
        with contextlib.suppress(OSError, SyntaxError):  # A dataclass's methods have no source.
            text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
            used += _globals_in(function.__code__)
            return f"{text}\n"
    if isinstance(value, np.ndarray):
        value = hashlib.sha256(value.tobytes()).hexdigest()
    is_plain = isinstance(value, int | float | str | tuple) and not name.startswith("_")
    return f"{name} = {value!r}\n" if is_plain else ""


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_in(inner)
