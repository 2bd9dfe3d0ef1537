"""The user's own Python modules, of which a run or an export keeps a copy in `modules/`.

They are those that a config or a `model.json` names, and those that they import, unless installed.
"""

import ast
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import pathlib
import re
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType

import psutil
from etils import epath

from diffuse.errors import UserError
from diffuse.runs import main_module
from diffuse.utils import files

FOLDER = "modules"
FORMAT_VERSION = 1
_INDEX = "copies.json"
Sources = dict[str, bytes]
"""Files by their path below a folder of `sys.path`."""

# Never the user's, even when they are installed from a checkout.
_LIBRARIES = {"diffuse", "etils", "flax", "grain", "jax", "kauldron", "optax", "orbax"}
_added_folders: list[str] = []
_first_seen: dict[str, tuple[object, bytes | None]] = {}
_imported_copies: dict[str, dict[str, ModuleType]] = {}


def named_in(node: object) -> set[str]:
    """Returns the import paths in a config's JSON or in a `model.json`."""
    if not isinstance(node, dict):
        return set().union(*map(named_in, node)) if isinstance(node, list) else set()
    own = {node[key] for key in ("__qualname__", "__const__") if key in node}
    own |= {
        node[key]
        for key in ("type", "task")
        if ":" in str(node.get(key))
        if isinstance(node[key], str)
    }
    return own.union(*map(named_in, node.values()))


def needed(import_paths: Iterable[str], stored: Sources | None = None) -> Sources:
    """Returns the user's files behind these paths: from `stored`, or else from `sys.path`."""
    paths = sorted(import_paths)
    found, seen = {}, set()
    waiting = [path.partition(":")[0] for path in paths]
    while waiting:
        name = waiting.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        stem = name.replace(".", "/")
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if (text := _own_text(file) if stored is None else stored.get(file)) is not None:
                found[file] = text
                waiting += _imports(file, text)
                break
    if stored is None and (definitions := main_module.definitions(paths)):
        found[main_module.FILENAME] = definitions.encode()
    return found


def is_users(module_name: str | None) -> bool:
    """Says whether a module is the user's own, and not an installed library's."""
    stem = (module_name or "").replace(".", "/")
    return stem == "__main__" or any(
        stem and _own_text(stem + end) for end in (".py", "/__init__.py")
    )


def edited(then: Sources, now: Sources) -> list[str]:
    """Lists the files whose code differs. Comments, layout and a config's own functions may."""
    shared = sorted(then.keys() & now.keys())
    return [file for file in shared if _code(file, then[file]) != _code(file, now[file])]


def fingerprint(sources: Sources) -> str:
    """Returns a hash that changes with what `edited` counts as an edit."""
    code = [(file, _code(file, text)) for file, text in sorted(sources.items())]
    return hashlib.sha256(repr(code).encode()).hexdigest()


def read(folder: epath.Path) -> Sources:
    """Returns the copies in a run or an export."""
    if not (folder / FOLDER / _INDEX).exists():
        return {}
    index = files.read_json(folder / FOLDER / _INDEX)
    files.check_format_version(index, FORMAT_VERSION, folder / FOLDER / _INDEX)
    names = [name for name in files.files_below(folder / FOLDER) if name in index["files"]]
    return {name: (folder / FOLDER / name).read_bytes() for name in names}


def write(folder: epath.Path, sources: Sources) -> None:
    if (earlier := read(folder)) == sources:
        return
    if not (folder / FOLDER / _INDEX).exists() and any(
        n[0] != "." for n in files.names_in(folder / FOLDER)
    ):
        raise UserError(
            f"A run keeps copies of your code in {folder / FOLDER}, which holds other files. "
            "Choose another --workdir."
        )
    for name in earlier.keys() - sources.keys():
        (folder / FOLDER / name).unlink()
    index = {"format_version": FORMAT_VERSION, "files": sorted(sources)}
    files.write_json(folder / FOLDER / _INDEX, index)
    for name, text in sources.items():
        if earlier.get(name) != text:
            with files.replacing(folder / FOLDER / name) as partial:
                partial.write_bytes(text)


def add_folder(folder: str) -> None:
    """Makes a folder's modules importable: after installed ones, and before earlier folders'."""
    if folder in sys.path and folder not in _added_folders:
        return
    _added_folders[:] = [folder, *(other for other in _added_folders if other != folder)]
    sys.path[:] = [entry for entry in sys.path if entry not in _added_folders] + _added_folders


def refresh(import_paths: Iterable[str]) -> None:
    """Forgets modules that were edited since their import, so that what is stored is what runs."""
    sources = needed(import_paths)
    _refresh(sources)


def _refresh(sources: Sources) -> None:
    if any(_is_stale(file, text) for file, text in sources.items()):
        _forget(sources)
        _first_seen.update({file: (None, text) for file, text in sources.items()})


def _is_stale(file: str, text: bytes) -> bool:
    if (module := sys.modules.get(_module_name(file))) is None or not file.endswith(".py"):
        _first_seen[file] = None, text  # It is about to be imported.
        return False
    spec, seen = _first_seen.get(file, (False, b""))
    if spec not in (None, module.__spec__):  # Someone else imported it, or reloaded it, some time.
        seen = _unchanged_text(module.__file__)
    _first_seen[file] = module.__spec__, seen
    return seen != text


def use(sources: Sources) -> str:
    """Makes these the modules that are imported from now on, and returns their folder."""
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:32]
    # A copy in the cache keeps bytecode out of the run, and works for a run in a bucket.
    folder = files.cache_dir("code") / digest
    write(folder, sources)
    _forget(sources)
    sys.path.insert(0, os.fspath(folder / FOLDER))
    importlib.invalidate_caches()
    return sys.path[0]


@contextlib.contextmanager
def imported(sources: Sources) -> Iterator[None]:
    """Within it, these stand in for any other modules of the same names."""
    code = {file: text for file, text in sources.items() if file.endswith(".py")}
    if all(_own_text(file) == text for file, text in code.items()):
        _refresh(code)
        yield
        return
    earlier = _forget(code)
    folder = use(code)
    sys.modules.update(_imported_copies.get(folder, {}))  # Two loads then give equal objects.
    try:
        yield
    finally:
        sys.path.remove(folder)
        _imported_copies[folder] = _forget(code)
        sys.modules.update(earlier)
        if folder not in _added_folders:  # Last of all, for imports within functions.
            _added_folders.append(folder)
            sys.path.append(folder)


def _forget(sources: Sources) -> dict[str, ModuleType]:
    tops = {_module_name(file).partition(".")[0] for file in sources} - {"__main__"}
    names = [name for name in sys.modules if name.partition(".")[0] in tops]
    return {name: sys.modules.pop(name) for name in names}


def _module_name(file: str) -> str:
    return re.sub(r"(/__init__)?\.\w+$", "", file).replace("/", ".")


def _own_text(file: str) -> bytes | None:
    top = _module_name(file).partition(".")[0]
    if top in _LIBRARIES or top in sys.stdlib_module_names or top == "__main__":
        return None
    spec = importlib.machinery.PathFinder.find_spec(top)
    with contextlib.suppress(ValueError):  # A module that was made by hand has no spec.
        spec = spec or importlib.util.find_spec(top)
    for place in (spec.submodule_search_locations or [spec.origin or ""]) if spec else ():
        path = pathlib.Path(place).parent / file
        if path.is_file() and not {"site-packages", "dist-packages"} & set(path.parts):
            return path.read_bytes()
    return None


def _unchanged_text(path: str | None) -> bytes | None:
    """Returns a file's text if it is older than this process, and so is what was imported."""
    is_old = (
        path and os.path.isfile(path) and os.path.getmtime(path) < psutil.Process().create_time()
    )
    return pathlib.Path(path).read_bytes() if path and is_old else None


def _imports(file: str, text: bytes) -> Iterator[str]:
    for node in ast.walk(_parsed(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.split("/")[: -node.level] if node.level else []
            prefix = [*package, *filter(None, [node.module])]
            yield from (".".join([*prefix, alias.name]) for alias in node.names)


def _parsed(text: bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # Importing it reports that.
        return ast.Module([], [])


def _code(file: str, text: bytes) -> str | bytes:
    if file == main_module.FILENAME:
        return text
    tree = _parsed(text)
    if b"konfig" in text:  # What these return is compared field by field.
        of_config = re.compile(r"get_config|sweep(_\w+)?")
        tree.body = [n for n in tree.body if not of_config.fullmatch(getattr(n, "name", ""))]
    return ast.dump(without_docstrings(tree))


def without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Constant("")
    return tree
