"""A CPU run asks the package index for nothing that only an extra needs."""

import importlib.metadata
import pathlib
import tomllib

import pytest
from packaging.requirements import Requirement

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
