import contextlib
import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

from diffuse.data import batches, batching, caching, decoding, open_dataset, transforms
from diffuse.errors import UserError


@pytest.fixture
def dataset(tmp_path, pictures):
    np.savez(tmp_path / "a.npz", images=pictures, labels=np.arange(12))
    return open_dataset(tmp_path / "a.npz")


def draw(dataset, steps, field="image", **options):
    with contextlib.closing(batches(dataset, **{"seed": 0} | options)) as stream:
        return np.stack([batch[field] for batch in itertools.islice(stream, steps)])


def test_each_epoch_is_a_new_shuffle_of_everything(dataset):
    epochs = draw(dataset, 12, "label", batch_size=5).reshape(5, 12)
    assert (np.sort(epochs) == np.arange(12)).all()
    assert len(np.unique(epochs, axis=0)) == 5
    assert (draw(dataset, 1, "label", batch_size=12, seed=1) != epochs[0]).any()


def test_the_order_never_changes(dataset):
    """Runs that are resumed by a later release depend on it."""
    assert draw(dataset, 1, "label", batch_size=6)[0].tolist() == [6, 11, 3, 8, 1, 4]


def test_workers_processes_and_restarts_do_not_matter(dataset):
    options = {"batch_size": 8, "flip": True}
    whole = draw(dataset, 7, num_workers=0, **options)
    shares = [
        draw(dataset, 4, start_step=3, process_index=i, process_count=4, num_workers=i, **options)
        for i in range(4)
    ]
    np.testing.assert_array_equal(np.concatenate(shares, axis=1), whole[3:])


def test_a_late_start_does_not_replay_the_steps_before(dataset):
    assert sorted(draw(dataset, 1, "label", batch_size=12, start_step=10**15)[0]) == [*range(12)]


def test_flips_are_even_and_change_between_epochs(dataset, pictures):
    images = draw(dataset.subset([4]), 1, batch_size=400, flip=True)[0]
    flipped = (images == pictures[4, :, ::-1]).all((1, 2, 3))
    assert 160 < flipped.sum() < 240
    assert (images[~flipped] == pictures[4]).all()
    assert (draw(dataset.subset([4]), 1, batch_size=20) == pictures[4]).all()


def test_fields_and_sizes_are_checked_at_once(dataset):
    with contextlib.closing(batches(dataset, batch_size=2, seed=0, fields=["label"])) as stream:
        assert list(next(stream)) == ["label"]
    with pytest.raises(UserError, match=r"no 'features'.*--features"):
        batches(dataset, batch_size=2, seed=0, fields=["features"])
    with pytest.raises(UserError, match="multiple of the number of processes"):
        batches(dataset, batch_size=3, seed=0, process_count=2)


def test_a_file_that_goes_bad_later_does_not_end_the_run(write_folder, pictures, capsys):
    folder = write_folder({f"{n}/0.png": pictures[n] for n in range(4)})
    dataset = open_dataset(folder)
    before = draw(dataset, 3, "label", batch_size=4, num_workers=0)
    (folder / "1" / "0.png").write_bytes(b"ruined")
    after = draw(dataset, 3, batch_size=4, num_workers=0)
    np.testing.assert_array_equal(after, pictures[np.where(before == 1, 2, before)])
    assert capsys.readouterr().err.count("1/0.png") == 1

    folder.rename(folder.with_name("unmounted"))
    with pytest.raises(UserError, match="have become unreadable"):
        draw(dataset, 1, batch_size=4, num_workers=0)


@pytest.fixture
def decodes(monkeypatch):
    found, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: found.append(1) or decode(*args))
    return found


def test_small_data_is_decoded_once_and_only_as_it_is_needed(
    write_folder, pictures, decodes, monkeypatch
):
    whole = open_dataset(write_folder({f"{n:02}.png": image for n, image in enumerate(pictures)}))
    dataset, options = whole.subset([9, 1, 4, 7, 2, 11]), {"batch_size": 4, "flip": True}
    draw(dataset, 1, num_workers=0, **options)
    assert len(decodes) == 4

    decodes.clear()
    monkeypatch.setattr(caching, "MAX_BYTES", 6 * (pictures[0].nbytes + 4))
    kept = draw(dataset, 9, num_workers=0, **options)
    assert len(decodes) == 6
    np.testing.assert_array_equal(draw(dataset, 9, num_workers=3, **options), kept)

    decodes.clear()
    monkeypatch.setattr(caching, "MAX_BYTES", caching.MAX_BYTES - 1)
    np.testing.assert_array_equal(draw(dataset, 9, num_workers=0, **options), kept)
    assert len(decodes) == 36


def test_a_transform_does_not_change_what_is_kept(write_folder, pictures):
    def halve(example, random):
        return example | {"image": example["image"] // 2}

    dataset = open_dataset(write_folder({"0.png": pictures[0]}))
    assert (draw(dataset, 50, batch_size=2, transform=halve) == pictures[0] // 2).all()


@pytest.mark.parametrize(("seconds", "most"), [(1e9, 10), (1e-9, 1)])
def test_quick_batches_are_read_several_at_once(dataset, monkeypatch, seconds, most):
    def shift(example, random):
        return example | {"label": random.integers(99)}

    options = {"batch_size": 8, "flip": True, "process_index": 1, "process_count": 2}
    options |= {"start_step": 5, "transform": shift}
    singly = [draw(dataset, 40, field, num_workers=0, **options) for field in ("image", "label")]
    sizes, flip = [], transforms.flip
    monkeypatch.setattr(transforms, "flip", lambda b, f: sizes.append(len(f) // 4) or flip(b, f))
    monkeypatch.setattr(batching, "_TASK_SECONDS", seconds)
    monkeypatch.setattr(batching, "_TASK_BYTES", 10.5 * 4 * (6 * 8 * 3 + 4))
    before = set(threading.enumerate())
    np.testing.assert_equal([draw(dataset, 40, f, **options) for f in ("image", "label")], singly)
    assert sizes[1] == 1 and max(sizes) == most
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("shape", "dtype"), [((1,), "B"), ((3,), "B"), ((8,), "f"), ((), "H")])
def test_a_flip_mirrors_the_marked_examples(shape, dtype):
    values = np.random.default_rng(0).integers(256, size=(3, 4, 5, *shape)).astype(dtype)
    flipped = transforms.flip({"image": values.copy()}, np.array([True, False, True]))["image"]
    np.testing.assert_array_equal(flipped, [values[0, :, ::-1], values[1], values[2, :, ::-1]])


def test_a_program_that_does_not_close_its_batches_ends_quietly():
    code = (
        "from diffuse import data; dataset = data.open_dataset('synthetic:2x2x1:3');"
        "stream = data.batches(dataset, batch_size=2, seed=0); next(stream)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr


def test_opening_data_loads_no_heavy_library():
    code = (
        "import sys, diffuse.data; diffuse.data.open_dataset('fashion_mnist')[0];"
        "print({'kauldron', 'tensorflow', 'jax', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
