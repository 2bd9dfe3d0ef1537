"""Paired images, vectors, class maps and floats, through `diffuse prepare` and from memory."""

import json
import shutil

import numpy as np
import pytest
from etils import epath
from PIL import Image

from diffuse.cli.main import main
from diffuse.data import in_memory, open_dataset
from diffuse.errors import UserError

ALL = {"extra_fields": ("source", "vector"), "floats": True}
IMAGES = np.arange(3 * 2 * 5 * 2, dtype=np.float32).reshape(3, 2, 5, 2) * 1000.25 - 7
ARRAYS = {"images": IMAGES, "sources": IMAGES[..., :1] / 8, "vectors": IMAGES[:, 0, 0]}


def assert_holds_the_arrays(dataset):
    batch = dataset.read(range(3), flipped=True)
    np.testing.assert_array_equal(batch["image"], IMAGES[:, :, ::-1], strict=True)
    np.testing.assert_array_equal(batch["source"], ARRAYS["sources"][:, :, ::-1], strict=True)
    np.testing.assert_array_equal(batch["vector"], ARRAYS["vectors"], strict=True)


def version(folder):
    return json.loads((folder / "prepared.json").read_text())["format_version"]


@pytest.mark.parametrize("name", ["shards", "out.npz"])
def test_prepare_keeps_floats_sources_and_vectors(tmp_path, name, capsys):
    np.savez(source := tmp_path / "data.npz", **ARRAYS, layout="NHWC")
    command = ["prepare", str(source), str(tmp_path / name)]
    assert main(command) == 2
    assert "--floats" in capsys.readouterr().err
    assert main([*command, "--floats"]) == 0
    assert_holds_the_arrays(prepared := open_dataset(tmp_path / name, **ALL))
    without = open_dataset(tmp_path / name, floats=True).info
    assert without.fields == ("image", "label")
    assert without.fingerprint != prepared.info.fingerprint
    with pytest.raises(UserError, match="--cfg=fields"):
        open_dataset(tmp_path / name)
    if name == "shards":
        assert version(tmp_path / name) == 3
        assert prepared.info.fingerprint == open_dataset(source, **ALL).info.fingerprint


def test_shards_of_the_second_format_version_still_open(request, tmp_path):
    shutil.unpack_archive(request.path.parent / "shards_v2.zip", tmp_path)
    assert_holds_the_arrays(open_dataset(tmp_path, **ALL))


def test_shards_of_bytes_are_not_floats(tmp_path):
    out = tmp_path / "out"
    assert main(["prepare", "scenes:count=4", str(out)]) == 0
    assert open_dataset(out).info.fingerprint == open_dataset("scenes:count=4").info.fingerprint
    with pytest.raises(UserError, match="rounded to 8 bits"):
        open_dataset(out, floats=True)


def test_prepare_takes_the_columns_of_a_table(write_folder, pictures, tmp_path):
    table = b"file,before,x,y\n1.png,0.png,1,2\n2.png,1.png,3,4\n"
    folder = write_folder({f"{n}.png": pictures[n] for n in range(3)} | {"metadata.csv": table})
    flags = "--source_column=before", "--vector_columns=y,x"
    assert main(["prepare", str(folder), str(tmp_path / "out"), *flags]) == 0
    batch = open_dataset(tmp_path / "out", extra_fields=ALL["extra_fields"]).read([0, 1])
    np.testing.assert_array_equal(batch["image"], pictures[1:3])
    np.testing.assert_array_equal(batch["source"], pictures[:2])
    assert batch["vector"].tolist() == [[2, 1], [4, 3]]


@pytest.mark.parametrize("suffix", ["", ".npz"])
def test_prepared_masks_say_whether_they_are_class_maps(write_folder, pictures, tmp_path, suffix):
    mask = np.full((6, 8, 3), 90, np.uint8)
    folder = write_folder({"images/a.png": pictures[0], "masks/a.png": mask})
    for value, flags in ((1, []), (90, ["--class_maps"])):
        out = f"{tmp_path}/{value}{suffix}"
        assert main(["prepare", str(folder), out, *flags]) == 0
        prepared = open_dataset(out, extra_fields=["mask"])
        assert (prepared[0]["mask"] == value).all()
        assert prepared.info.mask_ids_vary == (not flags)


def test_items_in_memory_take_sources_and_vectors(tmp_path):
    items = [
        {"image": image, "source": Image.fromarray(source[..., 0]), "vector": vector}
        for image, source, vector in zip(*ARRAYS.values(), strict=True)
    ]
    with in_memory.saved(items, epath.Path(tmp_path), None, keeps_floats=True) as path:
        np.savez(tmp_path / "stated.npz", **np.load(path), layout="NHWC")
    assert_holds_the_arrays(open_dataset(tmp_path / "stated.npz", **ALL))
