"""Names for nested values, whose leaves a type checker cannot follow."""

from typing import Any

Params = dict[str, Any]
"""Arrays in nested dicts, as Flax keeps weights."""
Json = dict[str, Any]
"""A JSON object."""
