"""The docs list the whole public surface, and their links lead somewhere."""

import collections
import importlib
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent


def test_the_listed_names_are_those_that_the_modules_offer():
    listed = collections.defaultdict(set)
    for row in re.findall(r"^\| `.*", (ROOT / "docs/api.md").read_text(), re.MULTILINE):
        module, *names = re.findall(r"`([\w.]+)`", row)
        listed[module].update(names)
    assert "diffuse.training" in listed
    for name, names in listed.items():
        module = importlib.import_module(name)
        assert names == set(getattr(module, "__all__", names & set(vars(module)))), name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
