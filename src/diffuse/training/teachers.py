"""Keeps a run, or prepared data, with the teacher's tokens that it began with.

Release 7ca1773 never antialiased DINOv2's position table, and its configs name the teacher as
today's do. So a checkpoint now records its teacher, and one that does not had those plain tokens.
"""

import dataclasses
import functools

from etils import epath

from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.progress import say
from diffuse.runs import checkpoints

KEY = "teacher"
"""Where the record of a run's data has the teacher's name."""


def as_before(features: PatchTokens | str, run: epath.Path, stored: str | None) -> PatchTokens:
    """Returns the teacher that a config names, given its run and the name of any stored tokens."""
    teacher = PatchTokens(features) if isinstance(features, str) else features
    if not isinstance(teacher, PatchTokens) or teacher.antialias is not None or not teacher.affine:
        return teacher
    plain = dataclasses.replace(teacher, antialias=False)
    if contents := checkpoints.newest_contents(run):
        stored = contents.get("data", {}).get(KEY, plain.name)
    if stored != plain.name:
        return teacher
    _say_once(
        f"note: This run or its data began with the tokens of {plain.name}, and goes on with them. "
        "For those of REPA's authors, start a new run on images, or prepare them again."
    )
    return plain


_say_once = functools.cache(say)
