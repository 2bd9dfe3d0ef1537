"""The two commands that take images, on models whose answers are known."""

import json
import os
import shutil

import gaussian
import numpy as np
import pytest
from official_checkpoints import import_micro_model
from PIL import Image

import diffuse
from diffuse import conditions, pictures, pixels
from diffuse.cli import input_files
from diffuse.cli.main import main
from diffuse.models import export

pytestmark = pytest.mark.end_to_end
IMAGES = pixels.to_bytes(gaussian.draws(3))
RIGHT = np.tile(np.arange(4) >= 2, (4, 1))
VECTORS = np.float32([[0.3], [-0.3], [0]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edit")
    vector = conditions.Vector(mean=(0.0,), std=(1.0,))
    named = conditions.Vector(mean=(0.0, 0.0), std=(1.0, 1.0), columns=("mass", "spin"))
    models = {
        "bytes": gaussian.model(),
        "floats": gaussian.float_model(std=8.0, conditions=(vector,)),
        "named": gaussian.float_model(conditions=(named,)),
        "inpaint": gaussian.model(conditions=(conditions.KnownPixels(shape=gaussian.SHAPE),)),
        "maps": gaussian.model(conditions=(conditions.ClassMap(shape=(4, 4), ids=(0, 1)),)),
    }
    for name, model in models.items():
        export.write(model, folder / name, {})
    for name, image in zip((1, 2, 10), IMAGES, strict=True):
        pixels.write_png(folder / "pictures" / f"{name}.png", image)
    Image.fromarray(RIGHT).save(folder / "mask.png")
    Image.new("L", (8, 4), 255).save(folder / "wide.png")
    Image.fromarray(np.eye(4, 12, dtype=bool)).save(folder / "edge.png")
    Image.fromarray(np.uint8(RIGHT[..., None] * [0, 255])).save(folder / "clear.png")
    np.save(folder / "two.npy", VECTORS[:2])
    np.save(folder / "images.npy", IMAGES)
    np.save(folder / "small.npy", IMAGES[:, :2, :2])
    maps = np.arange(3).repeat(16).reshape(3, 4, 4) % 2
    np.savez(
        folder / "data.npz", images=IMAGES, labels=[0, 0, 1], class_names=["b", "a"], masks=maps
    )
    np.savez(folder / "other.npz", images=IMAGES, labels=[0, 0, 1], class_names=["cat", "a"])
    np.savez(folder / "fields.npz", images=8 * gaussian.draws(3), vectors=VECTORS)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def load(name):
    return diffuse.load(name, allow_imports=True)


def edited(tmp_path, *arguments):
    assert main(["edit", *arguments, "--allow_imports", f"--out={tmp_path}/out.npz"]) == 0
    return np.load(tmp_path / "out.npz")


def likelihood(capsys, *arguments):
    assert main(["likelihood", *arguments, "--allow_imports", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "count", "labels"),
    [
        (["pictures/1.png", "--num=3"], 1, [2, 2, 2]),
        (["pictures"], 3, [2, 2, 2]),
        (["images.npy", "--labels=b,a"], 3, [1, 0, 1]),
        (["data.npz"], 3, [1, 1, 0]),
        (["data.npz", "--ignore_labels"], 3, [2, 2, 2]),
        (["other.npz", "--labels=a"], 3, [0, 0, 0]),
    ],
)
def test_edit_reads_each_kind_of_input_with_its_labels(tmp_path, arguments, count, labels):
    found = edited(tmp_path, "bytes", *arguments, "--mask=mask.png", "--seed=4")
    assert found["arr_1"].tolist() == labels
    named = None if 2 in labels else labels
    expected = load("bytes").edit(IMAGES[:count], named, 4, mask=RIGHT, num=3)
    np.testing.assert_array_equal(found["arr_0"], expected, strict=True)


def test_edit_takes_class_maps_from_the_data_and_the_mask_from_the_flag(tmp_path):
    found = edited(tmp_path, "maps", "data.npz", "--mask=mask.png")["arr_0"]
    maps = np.load("data.npz")["masks"]
    np.testing.assert_array_equal(
        found, load("maps").edit(IMAGES, [1, 1, 0], mask=RIGHT, source=maps)
    )


def test_a_mask_file_means_what_it_looks_like(tmp_path):
    expected = load("bytes").edit(IMAGES, mask=RIGHT)
    inverted = Image.fromarray(np.uint8(~RIGHT)).convert("P")
    inverted.putpalette([255, 255, 255, 0, 0, 0])
    clear = np.zeros((4, 4, 4), np.uint8)
    clear[RIGHT, 3] = 255
    scratched = np.zeros((16, 20), np.uint8)  # Thin lines outlast the shrinking and the crop.
    scratched[:, [10, 14, 19]] = 255
    for name, picture, flags in [
        ("a.png", inverted, []),
        ("a.gif", inverted, []),
        ("a.tif", inverted, []),
        ("a.jpg", Image.fromarray(255 * np.uint8(RIGHT)), []),
        ("deep.png", Image.fromarray(np.uint16(RIGHT)), []),
        ("black.png", Image.fromarray(~RIGHT), ["--redraw=black"]),
        ("clear.png", Image.fromarray(clear), ["--redraw=opaque"]),
        ("large.png", Image.fromarray(scratched), []),
    ]:
        picture.save(tmp_path / name)
        found = edited(tmp_path, "bytes", "images.npy", f"--mask={tmp_path / name}", *flags)
        np.testing.assert_array_equal(found["arr_0"], expected, name)

    command = f"sample inpaint --source=images.npy --allow_imports --out={tmp_path}/drawn.npz"
    assert main([*command.split(), f"--mask={tmp_path}/a.gif"]) == 0
    drawn = np.load(tmp_path / "drawn.npz")["arr_0"]
    np.testing.assert_array_equal(drawn, load("inpaint").sample(source=IMAGES, mask=RIGHT))


@pytest.mark.parametrize("name", ["mask-in-alpha", "mask-near-black", "mask-palette-inverted"])
def test_reported_masks_mark_the_middle(shared, name):
    found = input_files.masks(f"{shared}/inputs/{name}/input/m.png", (8, 8), None).values
    np.testing.assert_array_equal(found[0], np.pad(np.ones((4, 4), bool), 2))


def test_a_class_map_keeps_its_palettes_indices(tmp_path):
    picture = Image.fromarray(np.uint8(RIGHT)).convert("P")
    picture.putpalette([255, 255, 255, 0, 0, 0])
    picture.save(tmp_path / "map.png")
    np.testing.assert_array_equal(
        input_files.class_maps(f"{tmp_path}/map.png", (4, 4)).values[0], RIGHT
    )


@pytest.mark.parametrize(
    "command",
    [
        "edit bytes {} --mask=masks",
        "sample inpaint --source={} --mask=masks",
        "edit bytes {} --mask=masks --ignore_labels",
    ],
)
def test_folders_pair_by_name_and_results_keep_their_names(folder, tmp_path, capsys, command):
    is_data_set = "labels" in command
    names = ["a/B", "a/c", "b/a"] if is_data_set else ["a", "B", "c"]
    masks = dict(zip(names, [RIGHT, RIGHT.T, ~RIGHT], strict=True))
    os.chdir(tmp_path)
    os.mkdir("masks")
    for model in "bytes", "inpaint":
        os.symlink(folder / model, model)
    for name, image in zip(names, IMAGES, strict=True):
        pixels.write_png(f"photos/{name}.png", image)
        own = {"a": "mask_a.png", "B": "b.gif", "c": "c_mask.png"}[name[-1]]
        Image.fromarray(masks[name]).save(f"masks/{own}")
    words = [*command.format("photos").split(), "--allow_imports"]
    assert main([*words, "--out=out"]) == 0
    for name, image in zip(names, IMAGES, strict=True):
        changed = np.asarray(Image.open(f"out/{name}.png")) != image[..., 0]
        assert changed[masks[name]].mean() > 0.7 and not changed[~masks[name]].any()

    os.rename("masks/b.gif", "masks/d.gif")
    assert main([*words, "--out=out.npz"]) == 2
    assert "B.png in photos has no file of its name in masks" in capsys.readouterr().err
    assert main([*words, "--out=out.npz", "--pair_by=order"]) == 0
    assert np.load("out.npz")["names"].tolist() == names
    shutil.copy("masks/d.gif", "masks/b.gif")
    assert main([*words, "--out=out.npz"]) == 2
    assert "d.gif in masks has no image of its name in photos" in capsys.readouterr().err


def test_one_picture_finds_its_mask_and_masks_beside_images_are_no_images(tmp_path):
    both = shutil.copytree("pictures", tmp_path / "both")
    for name, mask in (1, RIGHT), (2, RIGHT.T), (10, ~RIGHT):
        Image.fromarray(mask).save(both / f"{name}_mask.png")
    found = edited(tmp_path, "bytes", str(both), f"--mask={both}")["arr_0"]
    np.testing.assert_array_equal(found, load("bytes").edit(IMAGES, mask=[RIGHT, RIGHT.T, ~RIGHT]))
    found = edited(tmp_path, "bytes", "pictures/2.png", f"--mask={both}", "--num=3")
    np.testing.assert_array_equal(
        found["arr_0"], load("bytes").edit(IMAGES[1], mask=RIGHT.T, num=3)
    )
    assert found["names"].tolist() == ["2_0", "2_1", "2_2"]


def test_no_two_results_share_a_name_or_leave_their_folder():
    assert input_files.result_stems(["a.png", "A.jpg"], 2) == ["a_0", "A_1"]
    assert input_files.result_stems(["a.png", "../b.png"], 2) == []


def test_no_spelling_or_link_lets_an_input_be_overwritten(folder, tmp_path, capsys):
    work = shutil.copytree(folder, tmp_path / "work")
    os.chdir(work)
    os.symlink("pictures", "linked")
    os.symlink("mask.png", "soft.png")
    os.link("mask.png", "hard.png")
    os.symlink("bytes/model.safetensors", "weights.npz")
    os.mkdir("links")
    os.symlink("../pictures/1.png", "links/a.png")
    pixels.write_png("bytes/samples/000000100.png", IMAGES[0])
    before = {path: path.read_bytes() for path in work.rglob("*") if path.is_file()}
    for command in [
        "sample inpaint --source=pictures/1.png --mask=mask.png --out=pictures/1.png",
        "sample inpaint --source=pictures --mask=mask.png --out=linked/../linked/2.png",
        "sample inpaint --source=pictures --mask=soft.png --out=mask.png",
        "sample floats --vectors=small.npy --out=./small.npy",
        "sample bytes --out=weights.npz",
        "sample bytes --out=bytes/samples/000000100.png",
        "sample inpaint --guide=bytes --out=bytes/checkpoints/ckpt_9",
        "edit bytes linked --strength=1 --out=pictures/10.png",
        "edit bytes links --strength=1 --out=pictures/1.png",
        "edit bytes pictures --mask=mask.png --out=hard.png",
    ]:
        assert main([*command.split(), "--allow_imports"]) == 2
        assert "would overwrite" in capsys.readouterr().err, command
    assert before == {path: path.read_bytes() for path in work.rglob("*") if path.is_file()}
    command = "edit bytes pictures --strength=0 --allow_imports --out=bytes/grid.png"
    assert main(command.split()) == main(command.split()) == 0


def test_twelve_bits_in_sixteen_need_their_white(tmp_path, capsys):
    Image.fromarray(16 * np.uint16(IMAGES[0, ..., 0])).save(tmp_path / "deep.png")
    arguments = "bytes", f"{tmp_path}/deep.png", "--strength=0"
    assert main(["edit", *arguments, "--allow_imports", f"--out={tmp_path}/out.npz"]) == 2
    assert "--white=4095" in capsys.readouterr().err
    np.testing.assert_array_equal(edited(tmp_path, *arguments, "--white=4080")["arr_0"], IMAGES[:1])


def test_edit_upscales(tmp_path):
    found = edited(tmp_path, "bytes", "small.npy", "--upscale=2", "--strength=0.8")["arr_0"]
    assert np.abs(found.reshape(3, 2, 2, 2, 2, 1).mean((2, 4)) - IMAGES[:, :2, :2]).max() <= 0.5


def test_a_grid_of_edits_names_the_null_class(tmp_path):
    command = "edit bytes images.npy --strength=0 --show_classes --allow_imports"
    assert main([*command.split(), f"--out={tmp_path}/grid.png"]) == 0
    tiles = pictures.with_class_names(IMAGES, [2, 2, 2], ("a", "b"))
    np.testing.assert_array_equal(Image.open(tmp_path / "grid.png"), pixels.grid(tiles)[..., 0])


def test_edit_runs_a_dit_through_its_autoencoder(tmp_path):
    model = import_micro_model(tmp_path / "model")
    shape = diffuse.load(model).description.image_shape
    images = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    mask = np.tri(*shape[:2], -shape[0] // 2, dtype=bool)
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "mask.npy", mask)
    flags = f"--mask={tmp_path}/mask.npy", "--labels=1", "--steps=2"
    found = edited(tmp_path, str(model), f"{tmp_path}/x.npy", *flags)["arr_0"]
    np.testing.assert_array_equal(found[:, ~mask], images[:, ~mask])
    assert (found != images)[:, mask].mean() > 0.9


def test_likelihood_gives_each_files_value_and_their_mean(capsys):
    record = likelihood(capsys, "bytes", "pictures")
    nats = load("bytes").log_likelihood(IMAGES)
    np.testing.assert_allclose(record["per_image"], -nats / (16 * np.log(2)))
    assert record["files"] == ["1.png", "2.png", "10.png"]
    assert record["bits_per_dim"] == pytest.approx(np.mean(record["per_image"]))
    assert record["standard_error"] == pytest.approx(np.std(record["per_image"]) / 2**0.5)
    assert main(["likelihood", "bytes", "pictures", "--allow_imports"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"{record['bits_per_dim']:.4f} ±" in lines[0]
    assert lines[3].endswith(record["files"][np.argmax(record["per_image"])])
    assert likelihood(capsys, "bytes", "data.npz", "--num=1")["standard_error"] is None


def test_likelihood_of_floats_takes_the_datas_own_vectors(capsys):
    record = likelihood(capsys, "floats", "fields.npz")
    nats = load("floats").log_likelihood(8 * gaussian.draws(3), vectors=VECTORS)
    np.testing.assert_allclose(record["per_image"], -nats / (16 * np.log(2)))
    given = likelihood(capsys, "floats", "fields.npz", "--vector=3")
    assert given["bits_per_dim"] > record["bits_per_dim"] + 3


def test_vector_columns_are_matched_by_name(tmp_path, capsys):
    x, spins = gaussian.draws(3), [5, 6, 7]
    nats = load("named").log_likelihood(x, vectors=np.c_[VECTORS, spins])
    rows = ["file_name,spin,mass"]
    for n in range(3):
        Image.fromarray(x[n, ..., 0]).save(tmp_path / f"{n}.tif")
        rows.append(f"{n}.tif,{spins[n]},{VECTORS[n, 0]}")
    (tmp_path / "metadata.csv").write_text("\n".join(rows))
    swapped = tmp_path.parent / "swapped.npz"
    np.savez(swapped, images=x, vectors=np.c_[spins, VECTORS])
    for arguments in (
        [tmp_path],
        [tmp_path, "--vector_columns=spin,mass"],
        [swapped, "--vector_columns=Spin,mass"],
    ):
        found = likelihood(capsys, "named", *map(str, arguments))["per_image"]
        np.testing.assert_allclose(found, -nats / (16 * np.log(2)), rtol=1e-5)
    flags = "--vector=5,0.3", "--vector_columns=spin,mass", "--num=3"
    found = likelihood(capsys, "named", str(swapped), *flags)["per_image"]
    assert found[0] == pytest.approx(-nats[0] / (16 * np.log(2)), rel=1e-5)


def test_what_sample_writes_is_read_back_with_its_units_and_classes(tmp_path, capsys):
    for model, flags in ("floats", ["--vector=0"]), ("bytes", []), ("bytes", ["--labels=b"]):
        labels = [] if flags else ["--labels=a,b"]
        for out in f"{tmp_path}/a.npz", f"{tmp_path}/a.npy":
            assert (
                main(["sample", model, *flags, "--num=3", "--allow_imports", f"--out={out}"]) == 0
            )
        from_npz = likelihood(capsys, model, f"{tmp_path}/a.npz", *flags[: model == "floats"])
        from_npy = likelihood(capsys, model, f"{tmp_path}/a.npy", *flags, *labels)
        np.testing.assert_allclose(from_npy["per_image"], from_npz["per_image"], rtol=1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("edit bytes images.npy --out=x.npz", "Say what to change"),
        ("edit bytes images.npy --strength=1 --out=images.npy", "overwrite the input"),
        ("edit bytes none.png --strength=1 --out=x.npz", "no file or folder none.png"),
        ("edit bytes pictures --upscale=2 --out=x.npz", "this model takes 2×2×1"),
        ("edit bytes data.npz --upscale=2 --out=x.npz", "to enlarge 2 times"),
        ("edit bytes images.npy --mask=small.npy --out=x.npz", "`mask` has shape"),
        ("edit bytes images.npy --strength=1 --source=pictures --out=x.npz", "no use for `source`"),
        ("edit maps images.npy --mask=mask.png --out=x.npz", "needs a class map"),
        ("likelihood bytes small.npy", "takes 4×4×1 images"),
        ("edit bytes pictures --mask=wide.png --out=x.npz", "do not line up"),
        ("edit bytes images.npy --mask=edge.png --out=x.npz", "outside the centre crop"),
        ("edit bytes images.npy --mask=clear.png --out=x.npz", "--redraw=white, black, transp"),
        ("edit bytes other.npz --strength=1 --out=x.npz", "Add --ignore_labels"),
        ("likelihood bytes images.npy --steps=7", "at least 8 steps"),
        ("likelihood floats fields.npz --vectors=two.npy", "2 rows, for 3 images"),
        ("likelihood named images.npy --vector=1,2 --vector_columns=mass,size", "lack 'spin'"),
        ("likelihood bytes images.npy --num=0", "at least 1"),
        ("likelihood bytes images.npy --split=val", "has no splits"),
        ("likelihood floats images.npy", "needs `vectors`"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(folder, capsys, command, message):
    assert main([*command.split(), "--allow_imports"]) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "x.npz").exists()
