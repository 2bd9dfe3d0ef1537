"""The files of a folder, a zip or tars, which are all read alike."""

import dataclasses
import posixpath
from collections.abc import Callable, Sequence

from diffuse.data.classes import Label


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """Files by index.

    Attributes:
        paths: Relative, with forward slashes.
        read: Returns a file's bytes, or only the first few if given a count.
        stamp: Returns a key that changes whenever the given files may have.
        labels: Labels by index, for storage that has its own.
        archives: For tars, a number for the one that each file is in. Several may use one path.
    """

    paths: Sequence[str]
    read: Callable[[int, int | None], bytes]
    stamp: Callable[[Sequence[int]], str]
    labels: dict[int, Label] = dataclasses.field(default_factory=dict)
    archives: Sequence[int] = ()

    def within(self, index: int, name: str) -> str:
        """Makes a name particular to the archive that a file is in."""
        return f"{self.archives[index]}:{name}" if self.archives else name


def suffix(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()
