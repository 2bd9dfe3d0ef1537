"""Moved to `diffuse.reports.ranking`."""

from diffuse.utils import lazy

__getattr__ = lazy.attributes(__name__, {"Criterion": "reports.ranking"})
