"""The exceptions that commands report without a traceback."""

import difflib
import importlib.util
import re
from collections.abc import Iterable
from typing import Protocol, runtime_checkable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it and exit with 2."""


class RunFailure(RuntimeError):
    """The input was fine and the work failed. Commands print the message and exit with 1."""


class DiffuseWarning(UserWarning):
    """The category of diffuse's warnings. The result is correct despite them."""


@runtime_checkable
class Checked(Protocol):
    def check(self) -> None:
        """Raises `UserError` for settings that would fail later."""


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


def require_extra(extra: str, modules: Iterable[str], purpose: str) -> None:
    """Refuses, with the install line, unless these modules are there."""
    if not all(map(importlib.util.find_spec, modules)):
        raise UserError(f"To {purpose}, {how_to_install(extra)}")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or XLA could not allocate. It needs no JAX, which is slow to import."""
    is_jaxs = type(error).__name__ == "JaxRuntimeError"
    is_about_memory = re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)) is not None
    return isinstance(error, MemoryError) or (is_jaxs and is_about_memory)


def outcome(error: BaseException) -> tuple[int, str] | None:
    """Returns a command's exit status and last message, or None for an unexpected error."""
    if isinstance(error, UserError | RunFailure | OSError):
        return 2 if isinstance(error, UserError) else 1, f"error: {error}"
    if is_out_of_memory(error):
        cause = first_line(error).rstrip(".") or "no size is known"
        return 2, f"error: Memory ran out ({cause}). Lower the batch size or the image size."
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def brief(error: BaseException) -> str:
    """Returns the message of one of diffuse's errors, or else the type and first line."""
    if isinstance(error, UserError | RunFailure):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"
