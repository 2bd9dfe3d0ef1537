"""A plain install has all that the package imports, and nothing that only an extra needs."""

import ast
import importlib.metadata
import pathlib
import tomllib

import pytest
from packaging.requirements import Requirement

import diffuse

PROJECT = tomllib.loads((pathlib.Path(__file__).parent.parent / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
ALWAYS = {Requirement(line).name for line in PROJECT["project"]["dependencies"]}
EXCLUDED = {
    (entry["package"]["name"], name)
    for entry in PROJECT["tool"]["uv"]["exclude-dependencies"]
    for name in entry["dependencies"]
}


def brought_by(requirement):
    """Yields each package that it adds, with the package that asks for it."""
    if requirement.name not in ALWAYS:
        yield "diffuse", requirement.name
        return
    for inner in map(Requirement, importlib.metadata.requires(requirement.name)):
        applies = (inner.marker and inner.marker.evaluate({"extra": e}) for e in requirement.extras)
        if any(applies) and inner.name not in ("jaxlib", "requests"):  # A CPU run has these too.
            yield requirement.name, inner.name


@pytest.mark.parametrize("extra", EXTRAS)
def test_uv_run_resolves_no_package_of_an_extra(extra):
    added = {pair for line in EXTRAS[extra] for pair in brought_by(Requirement(line))}
    assert added and added <= EXCLUDED


def test_every_import_works():
    """Many are made only on first use, so a run that trains says nothing of them."""
    # Other libraries import these two for us.
    statements = {"import tensorflow", "import gcsfs"}
    for path in pathlib.Path(diffuse.__file__).parent.rglob("*.py"):
        if "torch_pipeline" not in path.parts:
            nodes = ast.walk(ast.parse(path.read_bytes()))
            statements |= {
                ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)
            }
    assert "import tensorflow_datasets as tfds" in statements
    for statement in sorted(statements):
        module = statement.split()[1].replace("diffuse.convert.onnx_export", "onnx")
        if ("diffuse", module.partition(".")[0].lower()) not in EXCLUDED:
            exec(statement, {})
