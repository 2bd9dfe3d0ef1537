"""The exceptions that commands report without a traceback."""

import difflib
import re
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it and exit with 2."""


class DiffuseWarning(UserWarning):
    """Something to know of a result that is right all the same."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or else lists them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = ", ".join(choices[:20]) + (", …" if len(choices) > 20 else "")
    return f"Choose from: {shown}." if choices else "There are none to choose from."


def how_to_install(extra: str) -> str:
    """Returns the end of a sentence. `uv run --extra` would not do, as pyproject.toml explains."""
    return (
        f"install the `{extra}` extra. In diffuse's folder, run one of:\n"
        f"  pip install '.[{extra}]'\n  uv pip install --no-config --editable '.[{extra}]'"
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or XLA could not allocate. It needs no JAX, which is slow to import."""
    is_jaxs = type(error).__name__ == "JaxRuntimeError"
    is_about_memory = re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)) is not None
    return isinstance(error, MemoryError) or (is_jaxs and is_about_memory)


class RunFailure(RuntimeError):
    """The input was fine and the work failed. Commands print the message and exit with 1."""
