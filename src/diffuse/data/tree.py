"""The files of a folder, a zip or tars, which are all read alike, and finding one by name."""

import array
import bisect
import dataclasses
import posixpath
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from diffuse.data.classes import Label
from diffuse.errors import UserError

Marks = tuple[Label | None, str]
"""The label and the split that a file beside an image gives it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """Files by index.

    Attributes:
        paths: Relative, with forward slashes.
        read: Returns a file's bytes, or only the first few if given a count.
        stamp: Returns a key that changes whenever the given files may have.
        marks: By index, for storage that reads them as it lists its files.
        archives: For tars, a number for the one that each file is in. Several may use one path.
    """

    paths: Sequence[str]
    read: Callable[[int, int | None], bytes]
    stamp: Callable[[Sequence[int]], str]
    marks: dict[int, Marks] | None = None
    archives: Sequence[int] = ()

    def within(self, index: int, name: str) -> str:
        """Makes a name particular to the archive that a file is in."""
        return f"{self.archives[index]}:{name}" if self.archives else name


class ImageFinder:
    """Matches a cell to one of the sorted images: by its path, the end of it, or its stem."""

    def __init__(self, folder: str, images: Sequence[str]) -> None:
        self.folder, self._prefix = folder, f"{folder}/" if folder else ""
        start = bisect.bisect_left(images, self._prefix)
        self._below = images[start : bisect.bisect_left(images, f"{self._prefix}\U0010ffff")]
        # Each image goes by several names. Their hashes take a twentieth of a dict's memory.
        hashes, owners = array.array("q"), array.array("i")
        for number, path in enumerate(self._below):
            own = fold(path.removeprefix(self._prefix))
            for form in {own, posixpath.splitext(own)[0]}:
                for end in [f"/{form}", *_ends(form)]:  # Only a whole path has the slash.
                    hashes.append(hash(end))
                    owners.append(number)
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._owners = np.asarray(hashes)[order], np.asarray(owners)[order]

    def find(self, cell: str) -> list[str]:
        """Returns no more matches than it takes to tell that there are several."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        at = bisect.bisect_left(self._below, whole := self._prefix + name)
        if whole in self._below[at : at + 1]:
            return [whole]
        ends = _ends(fold(name).lstrip("/"))
        keys = [hash(ends[0]), *(hash(f"/{end}") for end in ends)]
        spans = zip(
            self._hashes.searchsorted(keys), self._hashes.searchsorted(keys, "right"), strict=True
        )
        return sorted({self._below[n] for low, high in spans for n in self._owners[low:high][:2]})

    def one(self, cell: str, place: str) -> str | None:
        if len(matches := self.find(cell)) > 1:
            raise UserError(
                f"{place}: {cell!r} could be {matches[0]} or {matches[1]}. Give the whole path."
            )
        return next(iter(matches), None)


def _ends(path: str) -> list[str]:
    return [path.split("/", cuts)[-1] for cuts in range(path.count("/") + 1)]


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def suffix(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()
