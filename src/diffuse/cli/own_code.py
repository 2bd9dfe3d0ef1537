"""Imports what a flag names as `module:name`. Only what a user typed may come here."""

import importlib
import os
import sys
from typing import Any

from diffuse.errors import UserError, brief, suggest


def imported(flag: str, text: str) -> Any:
    """The module is installed, or lies in the current folder, or is a path that ends in `.py`.

    A class is called with no arguments.
    """
    source, _, name = text.rpartition(":")
    is_file = source.endswith(".py")
    folder, module_name = os.path.split(source.removesuffix(".py")) if is_file else ("", source)
    if not module_name or module_name.startswith(".") or not name.isidentifier():
        raise UserError(f"{flag} takes code of your own as module:name, not {text!r}.")
    if is_file and not os.path.isfile(source):
        raise UserError(f"{flag}={text} names no file. Check the path {source}.")
    if (folder := os.path.abspath(folder)) not in sys.path:
        sys.path.append(folder)  # Last, so that no file there shadows a library.
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(
            f"{flag}={text} cannot be imported ({brief(error)}). Give a module that is installed "
            "or in the current folder, or the path of a .py file."
        ) from error
    place = getattr(module, "__file__", None) or module_name
    if is_file and os.path.realpath(place) != os.path.realpath(source):
        raise UserError(f"{source} has the name of another module, {place}. Rename it.")
    if not hasattr(module, name):
        public = (other for other in vars(module) if not other.startswith("_"))
        raise UserError(f"{place} has no {name!r}. {suggest(name, public)}")
    found = getattr(module, name)
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise UserError(
            f"{flag}={text} cannot be made with no arguments ({error}). Give its fields defaults, "
            "or name an instance of it."
        ) from error
