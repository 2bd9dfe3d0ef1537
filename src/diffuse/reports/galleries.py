"""The images, animations and texts that evaluators wrote, made small enough to embed."""

import base64
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from PIL import Image

from diffuse.reports.trials import Trial
from diffuse.utils import files

_MOST_FRAMES = 24
# Bounds the time that a report takes, and its size, however large the images are.
_MOST_BYTES_READ = 24 * 2**20
_LARGEST_KEPT, _LONGEST_SIDE = 150 * 2**10, 900
_LARGEST_ANIMATION, _LONGEST_TEXT = 4 * 2**20, 20_000
_ANIMATION = ".samples.gif"


class Frame(NamedTuple):
    """An image as a data address. One with text is never shrunk, here or by the page."""

    address: str
    width: int
    height: int
    has_text: bool


class Reel(NamedTuple):
    """The images of the trial at `place`, by step, and the prompts and texts of the last."""

    place: int
    frames: dict[int, Frame]
    prompts: list[str]
    text: str


class Gallery(NamedTuple):
    name: str
    reels: list[Reel]


def collect(trials: Sequence[Trial], leaders: int) -> list[Gallery]:
    """Returns a gallery for each evaluator that writes images, with `samples` first.

    The trials after the first `leaders` have only their last image, if there is room for it.
    """
    found = [
        (title, place, images)
        for place, trial in enumerate(trials)
        for name in files.names_in(trial.folder)
        for title, ending in ((name, ".png"), (f"{name}, animated", _ANIMATION))
        if (images := _images_in(trial.folder / name, ending))
    ]
    galleries: dict[str, Gallery] = {}
    for name, place, images in sorted(
        found, key=lambda item: item[0].partition(",")[0] != "samples"
    ):
        steps = sorted(images)
        room = _MOST_BYTES_READ // len(found) // max(images[steps[-1]].stat().length, 1)
        if place >= leaders and not room:
            continue
        count = min(_MOST_FRAMES, room) if place < leaders else 1
        frames = {step: _embedded(images[step]) for step in _spread(steps, count)}
        if whole := {step: frame for step, frame in frames.items() if frame}:
            prompts, text = (
                _text_beside(images[max(whole)], end) for end in (".txt", ".samples.txt")
            )
            reel = Reel(place, whole, prompts.splitlines(), text[:_LONGEST_TEXT])
            galleries.setdefault(name, Gallery(name, [])).reels.append(reel)
    return list(galleries.values())


def _images_in(folder: epath.Path, ending: str) -> dict[int, epath.Path]:
    names = files.names_in(folder) if folder.is_dir() else []
    matches = (re.fullmatch(rf"(\d+){re.escape(ending)}", name) for name in names)
    return {int(match[1]): folder / match[0] for match in matches if match}


def _text_beside(image: epath.Path, ending: str) -> str:
    path = image.with_suffix(ending)
    is_there = image.suffix == ".png" and path.exists()
    return path.read_bytes().decode(errors="replace") if is_there else ""


def _spread(steps: list[int], count: int) -> list[int]:
    """Returns evenly spaced steps, of which the last is always one."""
    if count < 2:
        return steps[-1:]
    return sorted({steps[round(i * (len(steps) - 1) / (count - 1))] for i in range(count)})


def _embedded(path: epath.Path) -> Frame | None:
    try:
        content, kind = path.read_bytes(), path.suffix[1:]
        image = Image.open(io.BytesIO(content)).convert("RGB")
    except (OSError, Image.DecompressionBombError):
        return None
    has_text = _has_text(image)
    if kind == "gif" and len(content) > _LARGEST_ANIMATION:
        return None
    if kind == "png" and len(content) > _LARGEST_KEPT:
        if not has_text:
            image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), reducing_gap=1.0)
        image.save(smaller := io.BytesIO(), "JPEG", quality=88)
        content, kind = smaller.getvalue(), "jpeg"
    address = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return Frame(address, *image.size, has_text)


def _has_text(image: Image.Image) -> bool:
    """Captions, headings and plots have blank margins. A bare grid's gaps are one row high."""
    grey = np.asarray(image.convert("L"))
    is_blank = grey.min(axis=1) == grey.max(axis=1)
    return bool((is_blank[1:] & is_blank[:-1]).any())
