"""WebDataset tars, Parquet files and TFDS."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from diffuse.data import MissingSplitError, open_dataset, storage
from diffuse.errors import UserError


@pytest.fixture
def webdataset(write_tar, pictures):
    """Every shard uses the same keys, as shards that were written apart do."""
    for shard, name in enumerate(["set-train-008", "set-train-009", "set-train-010", "set-val-0"]):
        path = write_tar(
            f"shards/{name}.tar",
            {
                "k.cls": b"%d\n" % [2, 0, 3, 1][shard],
                "k.png": pictures[shard],
                "k.depth.png": pictures[11],
                "k.txt": b"a caption",
            },
        )
    return path.parent


def test_tar_shards(webdataset, pictures, assert_holds):
    assert_holds(open_dataset(webdataset), pictures[:3], [2, 0, 3], "0123")
    assert_holds(open_dataset(webdataset, split="val"), pictures[3:4], [1], "0123")


def test_patterns_of_shards(webdataset, pictures, assert_holds):
    chosen = open_dataset(f"{webdataset}/set-train-{{009..010}}.tar")
    assert_holds(chosen, pictures[1:3], [0, 3], "0123")
    assert_holds(open_dataset(f"{webdataset}/*val*"), pictures[3:4], [1], "01")
    with pytest.raises(UserError, match=r"matches .*011\.tar"):
        open_dataset(f"{webdataset}/set-train-{{009..011}}.tar")


def test_labels_in_json_members(write_tar, pictures, assert_holds):
    members = {"0.jpg": pictures[0], "0.json": b'{"label": "dog"}'}
    members |= {"1.jpg": pictures[1], "1.json": b'{"label": "cat"}'}
    assert_holds(open_dataset(write_tar("a.tar", members)), pictures[:2], [1, 0], ["cat", "dog"])


@pytest.mark.parametrize(
    ("image", "other"), [("rgb.png", "seg.png"), ("jpg", "png"), ("png", "normal.png")]
)
@pytest.mark.parametrize("is_labelled", [False, True])
def test_a_sample_gives_one_example(write_tar, pictures, capsys, image, other, is_labelled):
    members = {}
    for n in range(3):
        members |= {f"{n}.{other}": pictures[11], f"{n}.{image}": pictures[n]}
        members |= {f"{n}.cls": b"1"} if is_labelled else {}
    assert (open_dataset(write_tar("a.tar", members)).read(range(3))["image"] == pictures[:3]).all()
    assert f"a.tar: 0.{other}, 1.{other}, 2.{other}.\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        ["cat/a.flip.png", "cat/a.png", "dog/b.flip.png", "dog/b.png"],
        ["cat.1.png", "cat.2.png", "dog.1.png", "dog.2.png"],
        ["a.flip.png", "a.png", "b.png", "c.png"],
    ],
)
def test_a_plain_tar_gives_what_its_folder_gives(write_tar, write_folder, pictures, names):
    contents = dict(zip(names, pictures, strict=False))
    packed, unpacked = (
        open_dataset(p) for p in (write_tar("a.tar", contents), write_folder(contents))
    )
    assert len(packed) == 4 and packed.info.fingerprint == unpacked.info.fingerprint


@pytest.mark.parametrize("length", [0, 700, 1024, 1200])
def test_a_cut_tar_is_refused(write_tar, pictures, length):
    path = write_tar("a.tar", {"0.png": pictures[0], "1.png": pictures[1]})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"a\.tar is damaged or cut short"):
        open_dataset(path)


@pytest.fixture
def write_parquet(tmp_path, encode):
    def write_parquet(name, images, labels=None, class_names=None):
        columns = {"img": [{"bytes": encode(image), "path": None} for image in images]}
        table = pa.table(columns | ({} if labels is None else {"label": labels}))
        if class_names:
            features = {"label": {"names": class_names, "_type": "ClassLabel"}}
            metadata = {"huggingface": json.dumps({"info": {"features": features}})}
            table = table.replace_schema_metadata(metadata)
        path = tmp_path / "hub" / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path, row_group_size=2)
        return path

    return write_parquet


def test_a_hub_repository(write_parquet, pictures, assert_holds, tmp_path):
    names = ["zebra", "ant", "moth"]
    write_parquet("train-00001-of-00002.parquet", pictures[3:5], [0, 0], names)
    write_parquet("train-00000-of-00002.parquet", pictures[:3], [1, 0, 1], names)
    write_parquet("test-00000-of-00001.parquet", pictures[5:7], [-1, -1], names)
    assert_holds(open_dataset(tmp_path / "hub"), pictures[:5], [1, 0, 1, 0, 0], names)
    assert_holds(open_dataset(tmp_path / "hub", split="val"), pictures[5:7])


@pytest.mark.parametrize("other", ["extra", "unlabeled", "gallery", "train_extra"])
def test_other_splits_stay_out_of_training(write_parquet, pictures, assert_holds, capsys, other):
    write_parquet(f"{other}-00000-of-00001.parquet", pictures[3:5], [-1, -1])
    folder = write_parquet("train-00000-of-00001.parquet", pictures[:2], [1, 0]).parent.parent
    assert_holds(open_dataset(folder), pictures[:2], [1, 0], "01")
    assert f"1 other split of {folder}: {other}." in capsys.readouterr().err
    assert_holds(open_dataset(folder, split=other), pictures[3:5])


def test_missing_shards_are_refused_unless_the_rest_are_asked_for(write_parquet, pictures):
    path = write_parquet("train-00000-of-00002.parquet", pictures[:2])
    with pytest.raises(UserError, match=r"only 1 of the 2 shards.*on_error=skip"):
        open_dataset(path.parent)
    assert len(open_dataset(path.parent, on_error="skip")) == len(open_dataset(path)) == 2


@pytest.mark.parametrize("name", ["train-00000-of-00001.parquet", "train/0000.parquet"])
def test_two_configs_are_not_merged(write_parquet, pictures, assert_holds, tmp_path, name):
    write_parquet(f"full/{name}", pictures[:2])
    write_parquet(f"mini/{name}", pictures[2:3])
    with pytest.raises(UserError, match=r"several data sets or configs: data/full/.*data/mini/"):
        open_dataset(tmp_path / "hub")
    assert_holds(open_dataset(tmp_path / "hub/data/mini"), pictures[2:3])
    assert_holds(open_dataset(f"{tmp_path}/hub/*.parquet"), pictures[:3])


def test_a_repository_s_figures_are_not_its_data(
    write_parquet, write_folder, pictures, assert_holds
):
    write_parquet("train.parquet", pictures[:9])
    folder = write_folder({f"figures/{n}.png": pictures[n] for n in (9, 10, 11)}, "hub")
    assert_holds(open_dataset(folder), pictures[:9])


@pytest.mark.parametrize(
    ("labels", "numbers"),
    [
        ([[1], [0], [1]], [1, 0, 1]),
        ([[0, 1], [1, 0], [0, 1]], [1, 0, 1]),
        ([[0, 1], [1], []], None),
    ],
)
def test_lists_give_classes_if_each_holds_one(
    write_parquet, pictures, assert_holds, labels, numbers
):
    path = write_parquet("a.parquet", pictures[:3], labels)
    assert_holds(open_dataset(path), pictures[:3], numbers, "01" if numbers else "")


def test_a_label_that_is_an_image_is_a_mask(write_parquet, pictures, encode, assert_holds):
    ids = pictures[:2, ..., 0] % 3
    path = write_parquet("a.parquet", pictures[:2], [{"bytes": encode(own)} for own in ids])
    assert_holds(open_dataset(path), pictures[:2])
    assert (open_dataset(path, masks="data").read([0, 1])["mask"] == ids).all()


def test_held_out_tars_have_the_classes_of_training(write_tar, pictures, assert_holds):
    write_tar("set/train.tar", {"cat/0.png": pictures[0], "dog/0.png": pictures[1]})
    folder = write_tar("set/val.tar", {"dog/1.png": pictures[2]}).parent
    assert_holds(open_dataset(folder, split="val"), pictures[2:3], [1], ["cat", "dog"])


@pytest.mark.parametrize("kind", ["*.unpacked", "*.json", "*.seal"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data.replace(b"1", b"2"), lambda _: b"{}"]
)
def test_a_damaged_cache_is_made_again(
    write_tar, write_parquet, pictures, assert_holds, tmp_path, monkeypatch, kind, damage
):
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "_SECONDS_WORTH_CACHING", 0)
    sources = (
        write_tar("a.tgz", {"0.png": pictures[0], "1.png": pictures[1]}),
        write_parquet("a.parquet", pictures[:2]),
    )
    before = [open_dataset(source).info for source in sources]
    cached = list((tmp_path / "cache" / "data").glob(kind))
    assert cached
    for path in cached:
        path.write_bytes(damage(path.read_bytes()))
        os.utime(path, (path.stat().st_mtime + 1,) * 2)  # A file system's clock is coarse.
    for source, info in zip(sources, before, strict=True):
        assert_holds(dataset := open_dataset(source), pictures[:2])
        assert dataset.info == info


def test_one_parquet_file(write_parquet, pictures, assert_holds):
    assert_holds(open_dataset(write_parquet("a.parquet", pictures)), pictures)
    path = write_parquet("b.parquet", pictures[:2], ["y", "x"])
    assert_holds(open_dataset(path), pictures[:2], [1, 0], "xy")
    with pytest.raises(MissingSplitError):
        open_dataset(path, split="val")


def test_bad_parquet_files(tmp_path):
    path = tmp_path / "a.parquet"
    for columns, message in [
        ({"url": ["x"]}, "needs one column of encoded images"),
        ({"image": [{"bytes": None, "path": "a.png"}]}, "hold paths, such as 'a.png', and no"),
        ({"image": [{"bytes": b"x", "path": "x"}]}, "Cannot read row 0 of"),
    ]:
        pq.write_table(pa.table(columns), path)
        with pytest.raises(UserError, match=message):
            open_dataset(path)
    path.write_text("version of a large-file pointer")
    with pytest.raises(UserError, match="git lfs pull"):
        open_dataset(path)


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    """TFDS with its look-ups in Google's storage turned off."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "none")
    pytest.importorskip("importlib_resources", reason="TFDS needs it to build a data set")
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    return tfds


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_tfds(tfds, tmp_path, pictures, file_format):
    names = [f"class {n}" for n in range(12)]

    def info(self):
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=names)}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def examples(self, rows):
        return ((n, {"image": pictures[n], "label": n}) for n in rows)

    members = {
        "VERSION": tfds.core.Version("1.0.0"),
        "__module__": __name__,
        "_info": info,
        "_generate_examples": examples,
        "_split_generators": lambda self, dl_manager: {
            "train": examples(self, range(9)),
            "validation": examples(self, range(9, 12)),
        },
    }
    name = f"toy_{file_format}"
    builder = type(name, (tfds.core.GeneratorBasedBuilder,), members)
    if file_format == "array_record":  # The other is built by its first use.
        config = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
        builder(file_format=file_format).download_and_prepare(download_config=config)

    for spec, split, rows in [
        (f"tfds:{name}", "train", range(9)),
        (tmp_path / name, "val", range(9, 12)),
        (tmp_path / name, "all", range(12)),
    ]:
        dataset = open_dataset(spec, split=split)
        batch = dataset.read(range(len(dataset)))
        assert sorted(batch["label"]) == [*rows]
        assert (batch["image"] == pictures[batch["label"]]).all()
        assert dataset.info.class_names == tuple(names)
