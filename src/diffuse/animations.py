"""A grid of clips that play at once, as a GIF or an MP4 file, and the clips of such a file."""

import fractions
import io
import json
import math
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from diffuse import pixels
from diffuse.errors import UserError, require_extra

SUFFIXES = (".gif", ".mp4")
_MARK = "diffuse sample, a grid of clips: "
# An even gap keeps a video's blocks of colour, which are two pixels wide, within one clip.
_SMALLEST_TILE, _GAP, _LONGEST_SIDE = 64, 2, 8192


class _Layout(NamedTuple):
    """The file's comment holds it. `shape` is that of one clip."""

    clips: int
    shape: tuple[int, ...]
    is_colour_map: bool
    zoom: int
    gap: int

    @property
    def columns(self) -> int:
        return math.ceil(math.sqrt(self.clips))

    @property
    def size(self) -> tuple[int, int]:
        rows, (height, width) = math.ceil(self.clips / self.columns), self._pitch
        return rows * height + self.gap, self.columns * width + self.gap

    @property
    def _pitch(self) -> list[int]:
        return [side * self.zoom + self.gap for side in self.shape[1:3]]

    def place(self, index: int) -> tuple[slice, ...]:
        """Returns a clip's part of all the frames."""
        corner = zip(divmod(index, self.columns), self._pitch, strict=True)
        return slice(None), *(slice(n * pitch + self.gap, (n + 1) * pitch) for n, pitch in corner)


def check_writable(suffix: str) -> None:
    if suffix == ".mp4":
        require_extra("video", ["av"], "write or read an .mp4")


def write(
    stream: IO[bytes],
    suffix: str,
    clips: Iterable[np.ndarray],
    count: int,
    fps: float,
    is_colour_map: bool,
) -> None:
    """Takes uint8 THWC clips. Small ones are enlarged, but one alone is written as it is."""
    for index, clip in enumerate(map(pixels.displayable, clips)):
        if index == 0:
            zoom = math.ceil(_SMALLEST_TILE / max(clip.shape[1:3])) if count > 1 else 1
            layout = _Layout(count, clip.shape, is_colour_map, zoom, _GAP * (count > 1))
            if max(layout.size) > _LONGEST_SIDE:
                raise UserError(
                    f"A grid of {count:,} clips would be {max(layout.size):,} pixels wide, and an "
                    f"animation may have {_LONGEST_SIDE:,}. Lower --num, or write a .npz."
                )
            frames = np.full((len(clip), *layout.size, 3), pixels.BACKGROUND, np.uint8)
        frames[layout.place(index)] = clip.repeat(zoom, axis=1).repeat(zoom, axis=2)
    encode = _as_gif if suffix == ".gif" else _as_mp4
    stream.write(encode(frames, fps, _MARK + json.dumps(layout)))


def read(data: bytes) -> np.ndarray | None:
    """Undoes `write`, but for what compression lost. Any other file gives None."""
    _, found, rest = data.partition(_MARK.encode())
    if not found:
        return None
    layout = _Layout(*json.JSONDecoder().raw_decode(rest[:200].decode("latin-1"))[0])
    if layout.is_colour_map:
        raise ValueError("it shows floats through a colour map, and does not hold their values")
    steps, height, width, channels = layout.shape
    frames = np.stack(list(_of_gif(data, steps) if data[:3] == b"GIF" else _of_mp4(data)))
    if len(frames) != steps:
        raise ValueError(f"it has {len(frames)} of its {steps} frames")
    blocks = (steps, height, layout.zoom, width, layout.zoom, 3)
    clips = (frames[layout.place(n)].reshape(blocks).mean(axis=(2, 4)) for n in range(layout.clips))
    return np.stack([np.rint(clip[..., :channels]).astype(np.uint8) for clip in clips])


def _as_gif(frames: np.ndarray, fps: float, comment: str) -> bytes:
    first, *rest = map(Image.fromarray, frames)
    # The format counts hundredths of a second, and browsers slow down anything below two.
    duration, content = 10 * max(round(100 / fps), 2), io.BytesIO()
    first.save(
        content,
        "GIF",
        save_all=True,
        append_images=rest,
        duration=duration,
        loop=0,
        comment=comment,
    )
    return content.getvalue()


def _of_gif(data: bytes, steps: int) -> Iterator[np.ndarray]:
    """Pillow stores a run of equal frames as one that lasts longer."""
    shown = [
        (np.asarray(frame.convert("RGB")), frame.info["duration"])
        for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))
    ]
    total = sum(duration for _, duration in shown)
    for frame, duration in shown:
        yield from [frame] * round(steps * duration / total)


def _as_mp4(frames: np.ndarray, fps: float, comment: str) -> bytes:
    import av

    # Players want H.264 with colour at half the size, and so with even sides.
    frames = np.pad(
        frames, [(0, 0), *((0, side % 2) for side in frames.shape[1:3]), (0, 0)], "edge"
    )
    with av.open(content := io.BytesIO(), "w", format="mp4") as container:
        container.metadata["comment"] = comment
        rate = fractions.Fraction(fps).limit_denominator(1001)
        video = container.add_stream("libx264", rate=rate, options={"crf": "12"})
        video.height, video.width, video.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(video.encode())
    return content.getvalue()


def _of_mp4(data: bytes) -> Iterator[np.ndarray]:
    check_writable(".mp4")
    import av

    with av.open(io.BytesIO(data), "r") as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
