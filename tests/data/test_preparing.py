import contextlib
import dataclasses
import json
import shutil
import threading

import numpy as np
import pytest

from diffuse.data import batches, open_dataset, prepare, preparing
from diffuse.data.latents import check_codec
from diffuse.errors import UserError


@dataclasses.dataclass
class Ramp:
    """A codec whose latents for a mirrored image are not the mirrored latents."""

    gain: float = 1.0
    calls: int = 0
    fails_at: int | None = None

    def latent_shape(self, image_shape):
        return image_shape

    def encode(self, images):
        self.calls += 1
        if self.calls == self.fails_at:
            raise KeyboardInterrupt
        mean = self.gain * images.cumsum(2, dtype=np.float32)
        return mean, mean + 1


def with_codec(codec=None, source="here"):
    return {"codec": codec or Ramp(), "codec_description": {"type": "ramp", "source": source}}


def left_edge(images):
    return images[:, :, :1] / 4


@pytest.fixture
def dataset(tmp_path, pictures, monkeypatch):
    monkeypatch.setattr(preparing, "_MIN_PER_SHARD", 5)
    np.savez(tmp_path / "source.npz", images=pictures, labels=np.arange(12))
    return open_dataset(tmp_path / "source.npz")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "prepared" / "out"


def test_pixel_shards_equal_their_source_wherever_they_move(dataset, out, pictures, assert_holds):
    prepare(dataset, out, batch_size=2)
    moved = open_dataset(out.rename(out.with_name("moved")))
    assert_holds(moved, pictures, range(12), dataset.info.class_names)
    assert moved.info.fingerprint == dataset.info.fingerprint
    np.testing.assert_array_equal(moved.read([7], flipped=True)["image"], pictures[[7], :, ::-1])
    assert [path.name for path in out.parent.iterdir()] == ["moved"]


def test_every_field_of_a_batch_is_flipped_together(dataset, out):
    options = {"features": left_edge, "features_name": "edge", "keep_pixels": True}
    prepared = prepare(dataset, out, batch_size=4, **with_codec(), **options)
    found, expected = (
        next(batches(d, batch_size=24, seed=0, flip=True, num_workers=0))
        for d in (prepared, dataset)
    )
    mean, std = Ramp().encode(expected["image"])
    expected |= {"mean": mean, "std": std, "features": left_edge(expected["image"]).astype("f2")}
    assert found.keys() == expected.keys()
    for field, values in expected.items():
        np.testing.assert_array_equal(found[field], values, strict=True)


def test_features_can_be_added_to_prepared_latents(dataset, out, tmp_path, pictures):
    latents = prepare(dataset, out, keep_pixels=True, **with_codec())
    both = prepare(latents, tmp_path / "both", features=left_edge, features_name="edge")
    batch, mirrored = both.read([11], flipped=True), pictures[11:, :, ::-1]
    np.testing.assert_array_equal(batch["mean"], Ramp().encode(mirrored)[0])
    np.testing.assert_array_equal(batch["features"], left_edge(mirrored))
    assert (both.info.codec, both.info.features) == (latents.info.codec, "edge")


def test_what_was_not_stored_is_refused(dataset, out, tmp_path):
    latents = prepare(dataset, out, flips=False, **with_codec())
    assert set(latents[0]) == {"label", "mean", "std"}
    with pytest.raises(UserError, match="without flips"):
        batches(latents, batch_size=2, seed=0, flip=True)
    with pytest.raises(UserError, match="--keep_pixels"):
        prepare(latents, tmp_path / "more", features=left_edge, features_name="edge")


def test_an_interrupted_call_leaves_nothing_and_resumes(dataset, out, pictures):
    with pytest.raises(KeyboardInterrupt):
        prepare(dataset, out, **with_codec(Ramp(fails_at=6)))  # A probe, and two views a shard.
    assert not out.exists()
    codec = Ramp()
    prepared = prepare(dataset, out, **with_codec(codec))
    assert codec.calls == 3
    np.testing.assert_array_equal(prepared.read(range(12))["mean"], Ramp().encode(pictures)[0])
    assert prepare(dataset, out, **with_codec(Ramp(fails_at=1))).info == prepared.info


def test_a_mount_point_is_filled_in_place(dataset, out, pictures, monkeypatch):
    out.mkdir(parents=True)
    inode = out.stat().st_ino
    monkeypatch.setattr("os.path.ismount", lambda path: True)
    with pytest.raises(KeyboardInterrupt):
        prepare(dataset, out, **with_codec(Ramp(fails_at=6)))
    with pytest.raises(UserError, match="Finish `diffuse prepare`"):
        open_dataset(out)
    prepared = prepare(dataset, out, **with_codec())
    np.testing.assert_array_equal(prepared.read(range(12))["mean"], Ramp().encode(pictures)[0])
    assert out.stat().st_ino == inode


def test_unfinished_work_of_other_weights_is_not_mixed_in(dataset, out, pictures):
    with pytest.raises(KeyboardInterrupt):
        prepare(dataset, out, **with_codec(Ramp(gain=2, fails_at=6)))
    prepared = prepare(dataset, out, **with_codec())
    np.testing.assert_array_equal(prepared.read(range(12))["mean"], Ramp().encode(pictures)[0])


def test_of_two_callers_one_does_the_work(dataset, out):
    codec, lengths = Ramp(), []

    def call():
        lengths.append(len(prepare(dataset, out, **with_codec(codec))))

    callers = [threading.Thread(target=call) for _ in range(2)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert lengths == [12, 12] and codec.calls == 7


def test_nothing_is_overwritten(dataset, out, tmp_path):
    prepare(dataset, out, **with_codec())
    with pytest.raises(UserError, match="other images or with other settings"):
        prepare(dataset.subset([1]), out, **with_codec())
    with pytest.raises(UserError, match="another codec"):
        prepare(dataset, out, **with_codec(Ramp(gain=2), source="there"))
    (tmp_path / "own.npz").write_bytes((tmp_path / "source.npz").read_bytes())
    for own in (tmp_path, tmp_path / "own.npz"):
        with pytest.raises(UserError, match="exists and is not prepared data"):
            prepare(dataset, own)
    with pytest.raises(UserError, match="which is read"):
        prepare(dataset.subset([1]), tmp_path / "source.npz")


def test_a_mismatch_with_the_config_is_an_error(dataset, out):
    info = prepare(dataset, out, **with_codec()).info
    moved = {"type": "ramp", "source": "there"}
    check_codec(info, moved, Ramp(gain=1.001))
    check_codec(dataset.info, moved)
    with pytest.raises(UserError, match="there does not encode as here did"):
        check_codec(info, moved, Ramp(gain=1.2))
    with pytest.raises(UserError, match="type is 'ramp' in the data and 'vae' in the config"):
        check_codec(info, {"type": "vae"})
    with pytest.raises(UserError, match="only latents"):
        check_codec(info, None)
    for options in ({"image_size": 6}, {"channels": 1}):
        with pytest.raises(UserError, match="prepared at 6x8x3"):
            open_dataset(out, **options)


def test_features_past_float16_are_refused(dataset, out):
    with pytest.raises(UserError, match="not finite"):
        prepare(dataset, out, features=lambda images: images * 1e4, features_name="large")


def test_a_held_out_split_lives_beside_the_training_shards(dataset, out):
    prepare(dataset.subset([0, 1]), out)
    prepare(dataset.subset([2]), out / "val")
    assert len(open_dataset(out)) == 2 and open_dataset(out, split="val")[0]["label"] == 2


def test_damaged_shards(dataset, out, pictures, capsys):
    prepare(dataset, out)
    shard = out / "shard-00001.array_record"
    data = bytearray(shard.read_bytes())
    data[data.index(pictures[6].tobytes()) + 9] ^= 1
    shard.write_bytes(data)
    with contextlib.closing(batches(open_dataset(out), batch_size=12, seed=0)) as stream:
        assert sorted(next(stream)["label"]) == [0, 1, 2, 3, 4, 5, 7, 7, 8, 9, 10, 11]
    assert "shard-00001" in capsys.readouterr().err

    shard.write_bytes(data[:-1])
    with pytest.raises(UserError, match=r"shard-00001.* cut short"):
        open_dataset(out)
    (out / "prepared.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade diffuse"):
        open_dataset(out)
    (out / "prepared.json").unlink()
    with pytest.raises(UserError, match=r"no prepared\.json"):
        open_dataset(out)


def test_npz_output(dataset, tmp_path, pictures, write_folder, assert_holds):
    path = tmp_path / "out" / "a.npz"
    prepare(dataset, path)
    with np.load(path) as saved:
        np.testing.assert_array_equal(saved["images"], pictures, strict=True)
        assert saved["labels"].tolist() == [*range(12)]
        assert tuple(saved["class_names"]) == dataset.info.class_names
    # It replaces its own earlier output, and reads back even a shape that is ambiguous.
    prepare(open_dataset(write_folder({"0.png": pictures[0, :3]})), path)
    assert_holds(open_dataset(path), pictures[:1, :3])
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(UserError, match="only pixels"):
        prepare(dataset, path, **with_codec())


def test_shards_of_the_first_format_version_still_open(request, tmp_path):
    shutil.unpack_archive(request.path.parent / "shards_v1.zip", tmp_path)
    prepared = open_dataset(tmp_path)
    images = np.arange(3 * 2 * 5 * 1, dtype=np.uint8).reshape(3, 2, 5, 1)[:, :, ::-1]
    batch = prepared.read(range(3), flipped=True)
    np.testing.assert_array_equal(batch["image"], images)
    np.testing.assert_array_equal(batch["std"], Ramp().encode(images)[1])
    np.testing.assert_array_equal(batch["features"], left_edge(images))
    assert [prepared.info.class_names[label] for label in batch["label"]] == ["b", "a", "b"]
    check_codec(prepared.info, {"type": "ramp", "source": "there"}, Ramp())


def test_of_two_callers_into_one_npz_one_waits(dataset, tmp_path, pictures, capsys, monkeypatch):
    path, said, results = tmp_path / "out" / "a.npz", threading.Event(), []
    monkeypatch.setattr(preparing, "say", lambda text: text.startswith("Waiting") and said.set())
    second = threading.Thread(target=lambda: results.append(prepare(dataset, path)))
    write_npz = preparing.npy.write_npz

    def write_while_another_calls(*arguments):
        second.start()  # It would raise if this were called twice.
        assert said.wait(60)
        write_npz(*arguments)

    monkeypatch.setattr(preparing.npy, "write_npz", write_while_another_calls)
    prepare(dataset, path)
    second.join()
    np.testing.assert_array_equal(results[0].read(range(12))["image"], pictures)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("is_written", [False, True])
def test_a_retry_tidies_up_after_a_killed_call(dataset, tmp_path, pictures, is_written):
    path = tmp_path / "out" / "a.npz"
    if is_written:
        prepare(dataset, path)
    prepare(dataset, path.with_name(".a.npz.shards"))
    path.with_name(".a.npz.shards").joinpath("prepared.json").unlink()  # Killed as it tidied.
    path.with_name(".a.npz.lock").touch()
    np.testing.assert_array_equal(prepare(dataset, path).read(range(12))["image"], pictures)
    assert list(path.parent.iterdir()) == [path]


def garble(path):
    path.write_bytes(path.read_bytes()[:100] + bytes(400) + path.read_bytes()[500:])


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize("damage", [garble, cut, lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["shard-00001.array_record", "prepared.json"])
def test_damaged_latents_in_the_cache_are_made_again(
    dataset, pictures, tmp_path, monkeypatch, damage, name
):
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path / "cache"))
    folder, codec = tmp_path / "cache" / "prepared" / "key", Ramp()
    prepare(dataset, folder, **with_codec())
    damage(folder / name)
    prepared = prepare(dataset, folder, **with_codec(codec))
    np.testing.assert_array_equal(prepared.read(range(12))["mean"], Ramp().encode(pictures)[0])
    assert codec.calls == (7 if name == "prepared.json" else 3)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_damaged_shard_is_made_again_and_the_rest_of_the_folder_kept(dataset, out, pictures):
    prepare(dataset, out)
    prepare(dataset.subset([2]), out / "val")
    cut(out / "shard-00000.array_record")
    np.testing.assert_array_equal(prepare(dataset, out).read(range(12))["image"], pictures)
    cut(out / "prepared.json")
    with pytest.raises(UserError, match=r"damaged prepared\.json"):
        prepare(dataset, out)
    assert len(open_dataset(out / "val")) == 1
