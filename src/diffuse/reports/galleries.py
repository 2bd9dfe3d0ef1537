"""The pictures that evaluators drew during training, made small enough to embed."""

import base64
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath
from PIL import Image

from diffuse import files
from diffuse.runs.trials import Trial

_MOST_FRAMES = 24
# Bounds the time that a report takes, and its size, however large the pictures are.
_MOST_BYTES_READ = 24 * 2**20
_LARGEST_KEPT, _LONGEST_SIDE = 150 * 2**10, 900


class Reel(NamedTuple):
    """One trial's pictures, as data addresses by step, and the prompts of the last."""

    label: str
    frames: dict[int, str]
    prompts: list[str]


class Gallery(NamedTuple):
    name: str
    reels: list[Reel]

    @property
    def steps(self) -> list[int]:
        return sorted({step for reel in self.reels for step in reel.frames})


def collect(trials: Sequence[Trial], labels: Sequence[str]) -> list[Gallery]:
    """Returns a gallery for each evaluator that draws, with `samples` first."""
    found = [
        (name, label, pictures)
        for trial, label in zip(trials, labels, strict=True)
        for name in files.names_in(trial.folder)
        if (pictures := _pictures(trial.folder / name))
    ]
    galleries: dict[str, Gallery] = {}
    for name, label, pictures in sorted(found, key=lambda item: item[0] != "samples"):
        steps = sorted(pictures)
        size = pictures[steps[-1]].stat().length
        count = min(_MOST_FRAMES, _MOST_BYTES_READ // len(found) // max(size, 1))
        frames = {step: _embedded(pictures[step]) for step in _spread(steps, count)}
        if whole := {step: frame for step, frame in frames.items() if frame}:
            listed = pictures[max(whole)].with_suffix(".txt")
            prompts = listed.read_bytes().decode(errors="replace") if listed.exists() else ""
            reel = Reel(label, whole, prompts.splitlines())
            galleries.setdefault(name, Gallery(name, [])).reels.append(reel)
    return list(galleries.values())


def _pictures(folder: epath.Path) -> dict[int, epath.Path]:
    names = files.names_in(folder) if folder.is_dir() else []
    return {int(name[:-4]): folder / name for name in names if re.fullmatch(r"\d+\.png", name)}


def _spread(steps: list[int], count: int) -> list[int]:
    """Returns evenly spaced steps, of which the last is always one."""
    if count < 2:
        return steps[-1:]
    return sorted({steps[round(i * (len(steps) - 1) / (count - 1))] for i in range(count)})


def _embedded(path: epath.Path) -> str | None:
    try:
        content, kind = path.read_bytes(), "png"
        image = Image.open(io.BytesIO(content))
        image.load()
    except (OSError, Image.DecompressionBombError):
        return None
    if len(content) > _LARGEST_KEPT:
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), reducing_gap=1.0)
        image.convert("RGB").save(smaller := io.BytesIO(), "JPEG", quality=88)
        content, kind = smaller.getvalue(), "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
