"""Paired images, vectors, class maps and floats in folders, tables and Parquet."""

import io
import json
import shutil

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

from diffuse.conditions import ClassMap
from diffuse.data import open_dataset
from diffuse.data.field_statistics import FieldSurvey
from diffuse.data.readers.numeric_columns import NumberReader
from diffuse.errors import UserError

BOTH = {"extra_fields": ("source", "vector")}
FIELD = np.random.default_rng(0).normal(-40, 900, (6, 8, 5)).astype(np.float32)
DEEP = np.random.default_rng(0).integers(2**16, size=(6, 8, 3), dtype=np.uint16)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def everything(dataset):
    return dataset.read(range(len(dataset)))


@pytest.fixture
def pairs(pictures):
    """Three images in `images/`, with their red channels in `sources/`."""
    images = {f"images/{n}.png": pictures[n] for n in range(3)}
    return images | {f"sources/{n}.bmp": pictures[n, ..., 0] for n in range(3)}


@pytest.mark.parametrize("archive", [None, "zip", "tar"])
def test_a_source_has_its_image_s_crop_and_flip(write_folder, pairs, archive):
    folder = write_folder({f"{s}/{p}": v for p, v in pairs.items() for s in ("train", "val")})
    spec = shutil.make_archive(folder, archive, folder) if archive else folder
    dataset = open_dataset(spec, image_size=4, split="val", **BOTH)
    batch = dataset.read([2, 0], flipped=np.array([True, False]))
    np.testing.assert_array_equal(batch["source"], batch["image"][..., :1], strict=True)
    assert (len(dataset), dataset.info.class_names) == (3, ())


def test_unread_sources_are_no_class_and_change_nothing(write_folder, pairs, capsys):
    alone = write_folder({path: v for path, v in pairs.items() if "images" in path}, "alone")
    with_sources = write_folder(pairs | {"sources/1.bmp": b"damaged"})
    assert open_dataset(with_sources).info.fingerprint == open_dataset(alone).info.fingerprint
    assert "sources/ not read" in capsys.readouterr().err


def test_the_fingerprint_covers_the_sources(write_folder, pairs):
    other = pairs | {"sources/1.bmp": pairs["sources/0.bmp"]}
    folders = write_folder(pairs, "a"), write_folder(other, "b")
    assert len({open_dataset(folder, **BOTH).info.fingerprint for folder in folders}) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "the source of images/1.png .* no file of that name"),
        (np.zeros((8, 6), np.uint8), "sources/1.bmp, the source of .* 8x6, and the image is 6x8"),
        (b"damaged", "sources/1.bmp, the source of .* not in a known image format"),
    ],
)
def test_a_bad_partner_is_named_or_skipped(write_folder, pairs, pictures, source, message):
    changed = pairs | {"sources/1.bmp": source}
    folder = write_folder({path: v for path, v in changed.items() if v is not None})
    with pytest.raises(UserError, match=message):
        open_dataset(folder, **BOTH)
    kept = everything(open_dataset(folder, on_error="skip", **BOTH))
    np.testing.assert_array_equal(kept["source"], pictures[[0, 2], ..., :1])


@pytest.mark.parametrize(
    ("name", "table", "column"),
    [
        ("metadata.csv", "conditioning_image,file_name\nedge/1.png,0.png\nedge/0.png,1.png", None),
        ("metadata.csv", "file;Edge map\n0.png;edge\\1.png\n1.png;./edge/0.png", "edge_map"),
        (
            "metadata.jsonl",
            "\n".join(
                json.dumps(
                    {"file_name": f"{n}.png", "conditioning_image_file_name": f"edge/{m}.png"}
                )
                for n, m in ((0, 1), (1, 0))
            ),
            None,
        ),
    ],
)
def test_a_table_pairs_images(write_folder, pictures, name, table, column):
    files = {"0.png": pictures[0], "1.png": pictures[1], name: table.encode()}
    folder = write_folder(files | {"edge/0.png": pictures[2], "edge/1.png": pictures[3]})
    dataset = open_dataset(folder, source_column=column, **BOTH)
    np.testing.assert_array_equal(everything(dataset)["image"], pictures[:2])
    np.testing.assert_array_equal(everything(dataset)["source"], pictures[[3, 2]])
    assert not dataset.info.class_names
    if not column:
        np.testing.assert_array_equal(everything(open_dataset(folder))["image"], pictures[:2])
    (folder / "edge/1.png").unlink()
    with pytest.raises(UserError, match=r"source of 0\.png .*line [12] names .*is not there"):
        open_dataset(folder, source_column=column, **BOTH)


def test_a_table_may_take_its_sources_from_the_masks(write_folder, pictures):
    files = {"images/a.png": pictures[0], "masks/a.png": pictures[1, ..., 0]}
    table = {"metadata.csv": b"file_name,conditioning_image\nimages/a.png,masks/a.png"}
    example = open_dataset(write_folder(files | table), **BOTH)[0]
    np.testing.assert_array_equal(example["source"], pictures[1, ..., :1])


@pytest.fixture
def with_table(write_folder, pictures):
    def with_table(text, name="metadata.csv", **options):
        folder = write_folder({"a.png": pictures[0], "b.png": pictures[1], name: text.encode()})
        return open_dataset(folder, vector_columns=["spin", "mass"], **BOTH, **options)

    return with_table


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,mass,spin\nb.png,2,1e-3\na.png,1234.5,-0.25\n"),
        ("metadata.csv", 'file_name,mass,spin\na.png,"1,234.5",-.25\nb.png,2.000,0.001\n'),
        (
            "metadata.csv",
            "Runs;;\nFile;Mass;Spin\n;kg;\na.png;1.234,5;\u22120,25\nb.png;2,000;1E-03",
        ),
        ("labels.tsv", "file\tmass\tspin\na.png\t1\xa0234,5\t-0,25\nb.png\t2\t0,001\n"),
        (
            "metadata.jsonl",
            '{"file_name": "a.png", "mass": 1234.5, "spin": -0.25}\n'
            '{"file_name": "b.png", "spin": "0.001", "mass": 2}',
        ),
    ],
)
def test_a_table_gives_vectors_in_the_order_of_the_named_columns(with_table, name, text):
    dataset, expected = with_table(text, name), np.float32([[-0.25, 1234.5], [0.001, 2]])
    np.testing.assert_array_equal(everything(dataset)["vector"], expected, strict=True)
    assert not dataset.info.class_names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,mass,spin\na.png,1,2\nb.png,,2", "line 3: mass holds no number"),
        ("file,mass,spin\na.png,1,2\nb.png,NaN,2", "line 3: mass is 'NaN'"),
        ("file,mass,spin,text\na.png,1,5,2,a cat\nb.png,1,2,a dog", "line 2 has more cells"),
        ("file;mass;spin\na.png;1,234;2\nb.png;1;2", "line 2: .* write 1.2340 or 1234"),
        ("file,mass,spin\na.png,1,2", "No table gives b.png a vector"),
        ("file,mass,spin\na.png,1,2\nb.png,1,2\na.png,1,3", "line 4 differs"),
        ("file,weight,spin\na.png,1,2\nb.png,1,2", "no column 'mass'. Its columns are file, w"),
    ],
)
def test_a_doubtful_vector_is_refused_by_line(with_table, text, message):
    with pytest.raises(UserError, match=message):
        with_table(text)


def test_decimal_commas_are_not_taken_for_the_delimiter(write_folder, pictures):
    table = {"metadata.csv": b"file;mass\n1.png;0,2\n2.png;0,1"}
    folder = write_folder({"1.png": pictures[1], "2.png": pictures[2]} | table)
    vectors = everything(open_dataset(folder, vector_columns=["mass"], **BOTH))["vector"]
    np.testing.assert_array_equal(vectors, np.float32([[0.2], [0.1]]))


def test_an_image_without_a_vector_can_be_skipped(with_table, pictures):
    dataset = with_table("file,mass,spin,label\na.png,,2,cat\nb.png,3,4,dog", on_error="skip")
    assert (len(dataset), dataset[0]["vector"].tolist(), dataset[0]["label"]) == (1, [4, 3], 1)
    np.testing.assert_array_equal(dataset[0]["image"], pictures[1])


@pytest.mark.parametrize(
    ("cells", "delimiter", "value"),
    [
        (["1.234"], ",", 1.234),
        (["1.234", "0.5"], ";", 1.234),
        (["1,234", "0,5"], ";", 1.234),
        (["1,234", "2,345.5"], ",", 1234),
        (["1'234.5"], ";", 1234.5),
        (["1.234"], ";", None),
        (["1,234"], ",", None),
        (["1.234", "0,5"], ";", None),
        (["1,234", "0,5", "0.5"], ";", None),
        *(([cell], ",", None) for cell in ["5%", "10³", "1_0", "inf", "1e39", "1.2.3", "-", "1 2"]),
    ],
)
def test_a_number_is_read_only_when_its_table_leaves_no_doubt(cells, delimiter, value):
    reader = NumberReader(cells, delimiter)
    if value is None:
        with pytest.raises(ValueError, match="is "):
            reader.read(cells[0])
    else:
        assert reader.read(cells[0]) == value


def test_parquet_gives_sources_and_vectors(tmp_path, pictures, encode):
    def column(images):
        return [{"bytes": encode(image), "path": None} for image in images]

    columns = {"conditioning_image": column(pictures[3:6, ..., 0]), "photo": column(pictures[:3])}
    columns |= {
        "mass": [1, 2, None],
        "wind": [[0.5, 6.0], [7.0, 8.0], [9.0, 9.0]],
        "id": list("abc"),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "data.parquet")
    with pytest.raises(UserError, match=r"vector in row 2 of .* missing"):
        open_dataset(path, vector_columns=["wind", "mass"], **BOTH)
    batch = everything(open_dataset(path, vector_columns=["wind", "mass"], on_error="skip", **BOTH))
    np.testing.assert_array_equal(batch["image"], pictures[:2])
    np.testing.assert_array_equal(batch["source"], pictures[3:5, ..., :1])
    np.testing.assert_array_equal(
        batch["vector"], np.float32([[0.5, 6, 1], [7, 8, 2]]), strict=True
    )
    backwards = everything(open_dataset(path, source_column="photo", **BOTH))
    np.testing.assert_array_equal(backwards["source"], pictures[:3])
    for options in ({"vector_columns": ["id"]}, {"source_column": "id"}):
        with pytest.raises(UserError, match="column 'id'"):
            open_dataset(path, **options, **BOTH)


@pytest.mark.parametrize(
    ("values", "write"),
    [
        (FIELD[..., :1], lambda v: tiff(v[..., 0].astype(np.float64))),
        (FIELD, lambda v: tiff(v, photometric="minisblack", planarconfig="contig")),
        (FIELD[..., :4], lambda v: tiff(v, photometric="rgb")),
        (FIELD, lambda v: tiff(v, photometric="minisblack")),
        (FIELD, lambda v: tiff(np.moveaxis(v, 2, 0), photometric="minisblack")),
        (FIELD[..., :1].astype(np.int16), lambda v: tiff(v[..., 0], compression="lzw")),
        (DEEP[..., :1], lambda v: imagecodecs.png_encode(v.copy())),
        (DEEP, imagecodecs.png_encode),
        (DEEP.astype(np.uint8), imagecodecs.png_encode),
    ],
)
def test_files_give_their_own_values_as_floats(write_folder, values, write):
    folder = write_folder({"images/a.tif": write(values), "sources/a.tif": tiff(FIELD[..., 0])})
    example = open_dataset(folder, floats=True, **BOTH)[0]
    np.testing.assert_array_equal(example["image"], np.float32(values), strict=True)
    np.testing.assert_array_equal(example["source"], FIELD[..., :1], strict=True)
    halved = open_dataset(folder, floats=True, image_size=(3, 4))[0]["image"]
    np.testing.assert_allclose(halved, values.reshape(3, 2, 4, 2, -1).mean((1, 3)), atol=0.01)


@pytest.mark.parametrize(
    ("other", "floats", "message"),
    [
        (FIELD[..., 0], False, "--cfg=fields"),
        (np.where(FIELD > 0, FIELD, np.inf)[..., 0], True, r"b\.tif .* infinite"),
        (DEEP, True, r"a\.tif .* has 1 and b\.tif .* has 3"),
    ],
)
def test_float_files_that_do_not_fit_are_named(write_folder, other, floats, message):
    folder = write_folder({"a.tif": tiff(FIELD[..., 0]), "b.tif": tiff(other)})
    with pytest.raises(UserError, match=message):
        open_dataset(folder, floats=floats)


def indexed(palette):
    image = Image.fromarray(np.ones((6, 8), np.uint8))
    image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    ("first", "second", "ids"),
    [
        (np.full((6, 8, 3), 7, np.uint8), np.full((6, 8, 3), 90, np.uint8), (7, 90)),
        (indexed([0, 0, 0, 9, 0, 0]), indexed([0, 0, 0, 9, 0, 0]), (1,)),
        (indexed([0, 0, 0, 9, 0, 0]), indexed([0, 0, 0, 0, 9, 0]), None),
        (np.full((6, 8, 3), (9, 0, 0), np.uint8), np.full((6, 8, 3), (0, 9, 0), np.uint8), None),
    ],
)
def test_class_maps_need_ids_that_hold_across_files(write_folder, pictures, first, second, ids):
    images = {"images/a.png": pictures[0], "images/b.png": pictures[1]}
    folder = write_folder(images | {"masks/a.png": first, "masks/b.png": second})
    assert (everything(open_dataset(folder))["mask"] == 1).all()
    survey = FieldSurvey(open_dataset(folder, extra_fields=["mask"]))
    if ids:
        assert ClassMap().for_data(survey).ids == ids
    else:
        with pytest.raises(UserError, match="grey PNG"):
            ClassMap().for_data(survey)
