"""Clips of videos and GIFs."""

import shutil

import numpy as np
import pytest
from PIL import Image

from diffuse.data import caching, open_dataset, transforms
from diffuse.errors import UserError
from diffuse.training.pipeline import Images

# A frame's level of grey is 8 times its number.
FRAMES = np.broadcast_to(np.uint8(8 * np.arange(30))[:, None, None, None], (30, 16, 32, 3)).copy()


def save(path, frames=FRAMES, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gif":
        first, *rest = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=rest, duration=40)
    elif path.suffix == ".npy":
        np.save(path, frames)
    else:
        av = pytest.importorskip("av", reason="needs the video extra")
        with av.open(str(path), "w", options=options) as container:
            stream = container.add_stream("libx264", rate=25, options={"g": "7", "crf": "5"})
            stream.height, stream.width = frames.shape[1:3]
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
    return path


def numbers_in(dataset):
    clips = dataset.read(range(len(dataset)))["image"]
    return np.rint(clips.mean(axis=(2, 3, 4)) / 8).astype(int).tolist()


@pytest.mark.parametrize("ending", ["mp4", "mkv", "avi", "gif", "npy"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_clip_begins_at_any_frame_and_stays_in_its_file(tmp_path, monkeypatch, ending, is_zipped):
    monkeypatch.setattr(caching, "MAX_BYTES", 0)
    save(tmp_path / f"films/rise/a.{ending}")
    save(tmp_path / f"films/fall/b.{ending}", FRAMES[:19:-1].copy())
    folder = tmp_path / "films"
    source = shutil.make_archive(str(folder), "zip", folder) if is_zipped else folder
    clips = open_dataset(source, kind="video", length=4, stride=3, image_size=8, channels=3)
    falling = [list(range(n, n - 4, -1)) for n in (29, 26, 23)]
    assert numbers_in(clips) == falling + [list(range(n, n + 4)) for n in range(0, 27, 3)]
    assert clips.read(range(12))["label"].tolist() == [0] * 3 + [1] * 9
    assert clips.info.spec["image"] == ((4, 8, 8, 3), np.uint8)
    assert clips.info.kind.fps == (10 if ending == "npy" else 25)


def test_frames_are_cropped_as_images_are_and_equal_ones_are_kept(tmp_path, pictures):
    frames = pictures[[0, 1, 1, 2]]
    expected = transforms.crop_bytes(frames, (4, 4, 3))
    for source in save(tmp_path / "a.gif", frames), frames[None]:
        found = open_dataset(source, kind="video", image_size=4)[0]["image"]
        np.testing.assert_array_equal(found, expected, strict=True)


def test_one_of_many_films_is_held_out_whole_and_of_a_few_the_end(tmp_path):
    def data():
        fields = {"kind": "video", "length": 3, "hold_out": None}
        return Images(source=str(tmp_path), batch_size=8, seed=0, **fields)

    save(tmp_path / "0.gif")
    assert numbers_in(data().held_out) == [[27, 28, 29]]
    assert numbers_in(data().sliding)[-1] == [21, 22, 23]
    for n in range(1, 10):
        shutil.copy(tmp_path / "0.gif", tmp_path / f"{n}.gif")
    (held_out,) = set(data().held_out.names)
    assert held_out not in data().sliding.names and len(data().sliding) == 9 * 28


def test_a_short_film_is_named_or_skipped(tmp_path):
    save(tmp_path / "a.gif")
    save(tmp_path / "b.gif", FRAMES[:3])
    with pytest.raises(UserError, match=r"b\.gif in .* has 3 frames, and an example takes 8"):
        open_dataset(tmp_path, kind="video", length=8)
    assert open_dataset(tmp_path, kind="video", length=8, on_error="skip").names == ["a.gif"] * 3
    with pytest.raises(UserError, match=r"sequences of 3 to 30 steps.*aux\.length"):
        open_dataset(tmp_path, kind="video")
    save(tmp_path / "b.gif", FRAMES[:, :8])
    with pytest.raises(UserError, match=r"a\.gif .* are 16×32×1, and those of b\.gif .*image_size"):
        open_dataset(tmp_path, kind="video", length=8)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.gif", {})],
)
def test_a_film_that_is_cut_short_is_named(tmp_path, name, options):
    noise = np.random.default_rng(0).integers(256, size=FRAMES.shape, dtype=np.uint8)
    data = (path := save(tmp_path / name, noise, **options)).read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(UserError, match=f"Cannot read {name} in"):
        open_dataset(tmp_path, kind="video", length=2)
