"""What a notebook or a script defines. It cannot be imported again, but an edit can be noticed."""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterable

FILENAME = "__main__.txt"


def definitions(import_paths: Iterable[str]) -> str:
    """Returns the text of the named classes and functions, and of those that they use."""
    scope = vars(sys.modules["__main__"])
    waiting = [re.split("[:.]", path)[1] for path in import_paths if path.startswith("__main__:")]
    found: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        value = scope.get(name)
        if name in found:
            continue
        if inspect.isclass(value) and value.__module__ == "__main__":
            parts = [_text(key, member) for key, member in vars(value).items()]
            waiting += [base.__name__ for base in value.__bases__]
        elif name.isupper() or (inspect.isfunction(value) and value.__module__ == "__main__"):
            parts = [_text(name, value)]
        else:
            continue
        found[name] = "".join(parts)
        waiting += re.findall(r"\w+", found[name])
    return "".join(f"# {name}\n{text}\n" for name, text in sorted(found.items()) if text)


def _text(name: str, value: object) -> str:
    if isinstance(value, int | float | str | tuple) and not name.startswith("_"):
        return f"{name} = {value!r}\n"
    if inspect.isfunction(value) and (function := inspect.unwrap(value)).__module__ == "__main__":
        with contextlib.suppress(OSError):  # A dataclass writes methods that have no source.
            return inspect.getsource(function)
    return ""
