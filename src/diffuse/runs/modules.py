"""The user's Python code, of which a run or an export keeps a copy in `modules/`.

That is the modules that a config or a `model.json` names, and those that they import, unless they
are installed. A process runs one version of each module, and refuses weights that need another.
What a notebook or a script defines cannot be imported, so its text is kept only to compare.
"""

import ast
import contextlib
import dis
import hashlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import os
import pathlib
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType

import numpy as np
import psutil
from etils import epath

from diffuse.errors import UserError
from diffuse.utils import files

FOLDER = "modules"
FORMAT_VERSION = 1
Sources = dict[str, bytes]
"""Files by their path below a folder of `sys.path`."""

_INDEX = "copies.json"
_MAIN = "__main__.txt"
# Never the user's, even when they are installed from a checkout.
_LIBRARIES = {"diffuse", "etils", "flax", "grain", "jax", "kauldron", "optax", "orbax"}
# By file: the spec of the import that this process runs, or None before that import, and its text.
_versions: dict[str, tuple[object, bytes]] = {}


def named_in(node: object) -> set[str]:
    """Returns the import paths in a config's JSON or in a `model.json`."""
    if not isinstance(node, dict):
        return set().union(*map(named_in, node)) if isinstance(node, list) else set()
    paths = {node[key] for key in ("__qualname__", "__const__") if key in node}
    types = (node.get(key) for key in ("type", "task"))
    paths |= {name for name in types if isinstance(name, str) and ":" in name}
    return paths.union(*map(named_in, node.values()))


def needed(import_paths: Iterable[str], stored: Sources | None = None) -> Sources:
    """Returns the user's code behind these paths: from `stored`, or as this process runs it."""
    paths = sorted(import_paths)
    definitions = _definitions(paths)
    if stored is None:
        found = _reachable(paths, lambda file: _imported_text(file) or _text_on_path(file))
    else:
        found = _reachable(paths, stored.get)
        definitions = {n: text for n, text in _sections(stored).items() if n in definitions}
    if definitions:
        found[_MAIN] = "".join(f"# {n}\n{text}" for n, text in definitions.items()).encode()
    return found


def is_users(module_name: str | None) -> bool:
    """Returns whether a module is the user's, and not an installed library's."""
    stem = (module_name or "").replace(".", "/")
    return stem == "__main__" or any(stem and _text_on_path(file) for file in _files_of(stem))


def edited(then: Sources, now: Sources) -> list[str]:
    """Lists the files whose code differs. Comments, layout and `get_config` do not count."""
    shared = sorted(then.keys() & now.keys() - {_MAIN})
    found = [file for file in shared if _code(file, then[file]) != _code(file, now[file])]
    return found + [_MAIN] * bool(_redefined(_sections(then), _sections(now)))


def fingerprint(sources: Sources) -> str:
    """Returns a hash that changes with what `edited` counts as an edit."""
    code = [(file, _code(file, text)) for file, text in sorted(sources.items())]
    return hashlib.sha256(repr(code).encode()).hexdigest()


def read(folder: epath.Path) -> Sources:
    """Returns the copies in a run or an export."""
    if not (index := files.read_record(folder / FOLDER / _INDEX, FORMAT_VERSION)):
        return {}
    names = [name for name in files.files_below(folder / FOLDER) if name in index["files"]]
    return {name: (folder / FOLDER / name).read_bytes() for name in names}


def write(folder: epath.Path, sources: Sources) -> None:
    copies, earlier = folder / FOLDER, read(folder)
    if earlier == sources:
        return
    if not (copies / _INDEX).exists() and any(name[0] != "." for name in files.names_in(copies)):
        raise UserError(
            f"A run keeps copies of your code in {copies}, which holds other files. "
            "Choose another --workdir."
        )
    for name in earlier.keys() - sources.keys():
        (copies / name).unlink()
    files.write_json(copies / _INDEX, {"format_version": FORMAT_VERSION, "files": sorted(sources)})
    for name, text in sources.items():
        if earlier.get(name) != text:
            with files.replacing(copies / name) as partial:
                partial.write_bytes(text)


def put_on_path(sources: Sources) -> str:
    """Puts these first on `sys.path`, and returns their folder."""
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:32]
    # A copy in the cache keeps bytecode out of the run, and works for a run in a bucket.
    folder = files.cache_dir("code") / digest
    write(folder, sources)
    sys.path.insert(0, os.fspath(folder / FOLDER))
    importlib.invalidate_caches()
    return sys.path[0]


def up_to_date(import_paths: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """Surrounds code that imports these paths, and must get what their files hold now."""
    return _one_version(_reachable(import_paths, _text_on_path))


@contextlib.contextmanager
def imported(sources: Sources) -> Iterator[None]:
    """Surrounds code that imports stored modules. It gets exactly these, or a `UserError`."""
    then = _sections(sources)
    if names := _redefined(then, _definitions(f"__main__:{name}" for name in then)):
        raise UserError(
            f"{names[0]} has been redefined since these weights were trained. Define it as "
            f"{FOLDER}/{_MAIN} in their folder has it."
        )
    code = {file: text for file, text in sources.items() if file != _MAIN}
    with _one_version(code), contextlib.ExitStack() as stack:
        if any(_text_on_path(file) != text for file, text in code.items()):
            stack.callback(sys.path.remove, put_on_path(code))
        yield
        # An import within a function would come too late to find this version.
        for file in code:
            with contextlib.suppress(Exception):  # The model may never call that function.
                importlib.import_module(_module_name(file))


def syntax_tree(function: Callable[..., object]) -> ast.Module:
    """It is empty for a function with no source, such as a dataclass's methods."""
    try:
        return _parsed(textwrap.dedent(inspect.getsource(function)))
    except OSError:
        return _parsed("")


def without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Constant("")
    return tree


def globals_in(code: CodeType) -> Iterator[tuple[str, list[str]]]:
    """Yields each global that the code loads, with the attributes that it then takes."""
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            attributes = itertools.takewhile(
                lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[index + 1 :]
            )
            yield step.argval, [each.argval for each in attributes]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from globals_in(inner)


@contextlib.contextmanager
def _one_version(code: Sources) -> Iterator[None]:
    """Refuses any other version of these modules, whether imported before the block or in it."""
    loaded = {file: module for file in code if (module := _module(file))}
    for file in code.keys() - loaded:
        _versions.pop(file, None)
    if any(_imported_text(file) is None and _is_recent(loaded[file]) for file in loaded):
        # The user imported it, perhaps before its last edit. No weights depend on it yet.
        for module in loaded.values():
            module.__spec__.loader.exec_module(module)  # type: ignore[union-attr]
    _check_versions(code)
    yield
    _check_versions(code)
    for file, text in code.items():
        _versions[file] = getattr(_module(file), "__spec__", None), text


def _check_versions(code: Sources) -> None:
    for file, text in code.items():
        if (running := _imported_text(file)) is None and (module := _module(file)):
            running = pathlib.Path(str(module.__file__)).read_bytes()
        if running is not None and _code(file, running) != _code(file, text):
            raise UserError(
                f"This process has imported another version of {file}, and can run only one. "
                "Restart Python. If one run needs both, give your newer module another name."
            )


def _module(file: str) -> ModuleType | None:
    """Returns the module of that name, if it was imported from a file that is still there."""
    module = sys.modules.get(_module_name(file))
    return module if os.path.isfile(getattr(module, "__file__", None) or "") else None


def _imported_text(file: str) -> bytes | None:
    """Returns the text that this process has imported, where that is known."""
    module, (spec, text) = sys.modules.get(_module_name(file)), _versions.get(file, (None, None))
    return text if module and (spec is None or spec is module.__spec__) else None


def _is_recent(module: ModuleType) -> bool:
    return os.path.getmtime(str(module.__file__)) > psutil.Process().create_time()


def _text_on_path(file: str) -> bytes | None:
    """Returns a file as a new import would find it, unless it is a library's."""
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


def _reachable(import_paths: Iterable[str], text_of: Callable[[str], bytes | None]) -> Sources:
    """Returns the files behind these paths, each after those that it imports."""
    found, seen = {}, {""}

    def visit(name: str) -> None:
        if "." in name:
            visit(name.rpartition(".")[0])
        if name in seen:
            return
        seen.add(name)
        for file in _files_of(name.replace(".", "/")):
            if (text := text_of(file)) is not None:
                for other in _imports(file, text):
                    visit(other)
                found[file] = text
                return

    for path in import_paths:
        visit(path.partition(":")[0])
    return found


def _files_of(stem: str) -> tuple[str, str]:
    return f"{stem}/__init__.py", f"{stem}.py"


def _module_name(file: str) -> str:
    return re.sub(r"(/__init__)?\.\w+$", "", file).replace("/", ".")


def _imports(file: str, text: bytes) -> Iterator[str]:
    for node in ast.walk(_parsed(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.split("/")[: -node.level] if node.level else []
            prefix = [*package, *filter(None, [node.module])]
            yield from (".".join([*prefix, alias.name]) for alias in node.names)


def _parsed(text: str | bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # Importing it reports that.
        return ast.Module([], [])


def _code(file: str, text: bytes) -> str | bytes:
    """Returns what counts of a file, in a form to compare."""
    if file == _MAIN:
        return text
    tree = _parsed(text)
    if b"konfig" in text:  # What these return is compared field by field.
        of_config = re.compile(r"get_config|sweep(_\w+)?")
        tree.body = [n for n in tree.body if not of_config.fullmatch(getattr(n, "name", ""))]
    return ast.dump(without_docstrings(tree))


def _definitions(import_paths: Iterable[str]) -> dict[str, str]:
    """Returns the text of what these name in `__main__`, and of the globals that that uses."""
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
        found[name] = "".join(_definition(key, member, waiting) for key, member in members.items())
    return {name: f"{text}\n" for name, text in sorted(found.items()) if text}


def _definition(name: str, value: object, used: list[str]) -> str:
    """Adds the globals that a function reads to `used`."""
    function = inspect.unwrap(value) if inspect.isfunction(value) else None
    if function and function.__module__ == "__main__" and (tree := syntax_tree(function)).body:
        used += (other for other, _ in globals_in(function.__code__))
        return f"{ast.unparse(tree)}\n"
    if isinstance(value, np.ndarray):
        value = hashlib.sha256(value.tobytes()).hexdigest()
    is_plain = isinstance(value, int | float | str | tuple) and not name.startswith("_")
    return f"{name} = {value!r}\n" if is_plain else ""


def _sections(sources: Sources) -> dict[str, str]:
    """Returns the definitions in `__main__.txt` by name."""
    _, *parts = re.split(r"(?m)(?:\A|(?<=\n\n))# (\w+)\n", sources.get(_MAIN, b"").decode())
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _redefined(then: dict[str, str], now: dict[str, str]) -> list[str]:
    def code(text: str) -> str:
        tree = without_docstrings(_parsed(text))
        # A tuple of functions is no Python, and shows their addresses.
        return ast.dump(tree) if tree.body else re.sub(r"0x\w+", "", text)

    return [name for name in then if name in now and code(then[name]) != code(now[name])]
