"""Joins the files of `torch_pipeline/`, which diffuse ships as data and never imports.

From a repository, diffusers fetches only one file of code for each component.
"""

import ast
import pathlib

_FOLDER = pathlib.Path(__file__).with_name("torch_pipeline")


def joined(name: str) -> str:
    """Returns a module's code, after that of the siblings that it needs, below all the imports."""
    plain: set[str] = set()
    named: dict[str, set[str]] = {}
    bodies: dict[str, str] = {}

    def add(module: str, level: int = 1) -> str | None:
        file = _FOLDER.joinpath(*[".."] * (level - 1), f"{module.replace('.', '/')}.py")
        source = file.read_text(encoding="utf-8")
        tree = ast.parse(source)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                plain.add(ast.unparse(node))
            elif not node.level:
                named.setdefault(str(node.module), set()).update(map(ast.unparse, node.names))
            elif node.module not in bodies:
                add(str(node.module), node.level)
        bodies[module] = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
        return ast.get_docstring(tree)

    summary = add(name)
    lines = [f"from {module} import {', '.join(sorted(names))}" for module, names in named.items()]
    head = "\n".join([f'"""{summary}"""', "", *sorted(plain), *sorted(lines)])
    return "\n\n\n".join([head, *bodies.values()]) + "\n"
