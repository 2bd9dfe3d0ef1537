"""The frames of one video or GIF, decoded as they are read."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath
from PIL import Image, ImageSequence

from diffuse import animations
from diffuse.data import decoding, transforms
from diffuse.data.readers import lazy
from diffuse.errors import UserError
from diffuse.utils.progress import say

SUFFIXES = frozenset({"gif", "mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "ogv"})
# FFmpeg also knows playlists, which would have it open other files and addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg"}
_USUAL_GIF_MILLISECONDS = 100

Opener = Callable[[], IO[bytes]]


class Contents(NamedTuple):
    """`places` finds each frame: a video's timestamps, or the numbers of a GIF's pictures."""

    size: list[int]
    channels: int
    fps: float
    places: list[int]


def inspect(opener: Opener, *, is_gif: bool) -> Contents:
    """Decodes all of it, since headers miscount frames."""
    with opener() as file:
        return _inspect_gif(file) if is_gif else _inspect_video(file)


def frames(opener: Opener, found: Contents, shape: tuple[int, ...], *, is_gif: bool) -> lazy.Array:
    """Each is cropped to `shape` as images are."""
    places = np.array(found.places)

    def read(first: int, stop: int) -> np.ndarray:
        with opener() as file:
            pictures = (
                _gif_frames(file, places[first:stop])
                if is_gif
                else _video_frames(file, places, first)
            )
            with contextlib.closing(pictures):
                cropped = [
                    transforms.to_array(p, shape) for p in itertools.islice(pictures, stop - first)
                ]
        if len(cropped) < stop - first:
            raise ValueError("it is cut short")
        return np.stack(cropped)

    return lazy.Lazy((len(places), *shape), np.uint8, read)


def clips_of_grid(path: epath.Path, name: str) -> np.ndarray | None:
    """Takes apart a grid that `diffuse sample` wrote. Any other file gives None."""
    try:
        clips = animations.read(path.read_bytes())
    except UserError:
        raise
    except Exception as error:  # Damaged files raise errors of almost every type.
        raise UserError(f"Cannot read {name}: {error}. Sample again, to a .npz.") from error
    if clips is not None:
        say(
            f"note: {name} is compressed, which changes its pixels. A .npz holds the exact samples."
        )
    return clips


def _inspect_gif(file: IO[bytes]) -> Contents:
    gif, durations, is_grey = decoding.open_header(file.read()), [], True
    for picture in ImageSequence.Iterator(gif):
        colours = np.asarray(transforms.on_white(picture).convert("RGB"))
        is_grey = is_grey and bool((colours == colours[..., :1]).all())
        durations.append(picture.info.get("duration") or _USUAL_GIF_MILLISECONDS)
    # Writers store a run of equal frames as one that lasts longer.
    repeats = np.array(durations) / min(durations)
    is_merged = np.allclose(repeats, np.rint(repeats)) and repeats.mean() <= 10
    places = np.repeat(np.arange(len(repeats)), np.rint(repeats).astype(int) if is_merged else 1)
    fps = 1000 * len(places) / sum(durations)
    return Contents([gif.height, gif.width], 1 if is_grey else 3, fps, places.tolist())


def _gif_frames(file: IO[bytes], places: np.ndarray) -> Any:
    gif = decoding.open_header(file.read())
    for place in places.tolist():
        gif.seek(place)
        yield transforms.on_white(gif).convert("RGB")


@contextlib.contextmanager
def _stream(file: IO[bytes]) -> Iterator[Any]:
    import av

    try:
        with av.open(file, "r", container_options=_OPTIONS) as container:
            if not container.streams.video:
                raise ValueError("it holds no video")
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError("it is damaged, cut short, or not a video") from error


def _inspect_video(file: IO[bytes]) -> Contents:
    with _stream(file) as stream:
        container, places, packets, first, end = stream.container, [], 0, None, 0.0
        for packet in container.demux(stream):
            packets += packet.size > 0
            for frame in packet.decode():
                first, end = first or _upright(frame), frame.time or end
                places.append(-1 if frame.pts is None else frame.pts)
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        # Matroska states only the duration, and an AVI counts the frames that it dropped.
        stated = (container.duration or 0) / 1e6 * (len(container.streams) == 1)
        is_short = packets < stream.frames and "avi" not in container.format.name
        if first is None or is_short or (fps and end + 2 / fps < 0.9 * stated):
            raise ValueError("it is cut short")
        channels = 1 if stream.format.name.startswith("gray") else 3
    return Contents([first.height, first.width], channels, fps, places)


def _video_frames(file: IO[bytes], places: np.ndarray, first: int) -> Any:
    """Decodes from the key frame before `first`, or from the start if timestamps do not tell."""
    if first and (np.diff(places) > 0).all():
        with _stream(file) as stream:
            stream.container.seek(int(places[first]), stream=stream)
            decoded = itertools.dropwhile(
                lambda f: f.pts < places[first], stream.container.decode(stream)
            )
            if (frame := next(decoded, None)) and frame.pts == places[first]:
                yield from map(_upright, itertools.chain([frame], decoded))
                return
        file.seek(0)
    with _stream(file) as stream:
        yield from map(_upright, itertools.islice(stream.container.decode(stream), first, None))


def _upright(frame: Any) -> Image.Image:
    """A phone stores how it was held."""
    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
