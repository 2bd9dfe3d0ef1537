import json
import pathlib

import numpy as np
import pytest
from PIL import Image

from diffuse.cli.main import main


@pytest.fixture(autouse=True)
def sides(tmp_path, monkeypatch):
    """Large real pictures in a folder, and small samples that are brighter by 51 levels."""
    monkeypatch.chdir(tmp_path)
    levels = np.arange(0, 200, 10, dtype=np.uint8)
    (tmp_path / "real").mkdir()
    for level in levels:
        Image.new("L", (20 + int(level) // 10, 16), int(level)).save(f"real/{level}.png")
    np.savez("fake.npz", np.broadcast_to(levels[:, None, None, None] + 51, (20, 8, 8, 1)))
    np.save("features.npy", np.random.default_rng(0).normal(size=(20, 5)))


def scored(capsys, *arguments):
    assert main(["score", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_feature_files_give_the_reference_values(references, capsys):
    reference = np.load(references / "metrics.npz")
    np.save("a.npy", reference["real"])
    np.save("b.npy", reference["fake"])
    names = ["precision", "recall", "density", "coverage"]
    result = scored(capsys, "a.npy", "b.npy", f"--metrics=fd,kid,{','.join(names)}", "--k=3")
    keys = {"fd": "frechet", "kid": "kid"} | {name: f"{name}_k3" for name in names}
    for name, key in keys.items():
        assert result[name] == pytest.approx(reference[key], rel=1e-9)
    assert (result["features"], result["real_count"], result["fake_count"]) == (
        "unrecorded",
        500,
        400,
    )


def test_real_images_are_cropped_to_the_samples_size(capsys):
    assert main(["score", "real", "fake.npz", "--features=pixels@5"]) == 0
    out, err = capsys.readouterr()
    # Only the means differ: by 0.2 in each of 25 features.
    assert out.startswith("fd_pixels_5: 1 ± ")
    assert "real_count: 20\nfake_count: 20" in out
    assert "real: 20 images of 8×8×1" in err and "warning: 20 images are too few" in err


def test_saved_statistics_bring_their_features_and_refuse_others(capsys):
    saving = ["score", "real", "--features=pixels@5", "--save=real.npz", "--save_images=7"]
    assert main([*saving, "--image_size=8"]) == 0
    assert np.load("real.npz")["arr_0"].shape == (7, 8, 8, 3)
    result = scored(capsys, "real.npz", "fake.npz", "--metrics=fd,recall")
    assert (result["fd"], result["fd_name"]) == (pytest.approx(1, rel=1e-5), "fd_pixels_5")
    assert scored(capsys, "real.npz", "real.npz")["fd"] == pytest.approx(0, abs=1e-9)
    assert scored(capsys, "fake.npz", "real.npz")["fd_spread"] > 0

    assert main(["score", "real.npz", "fake.npz", "--features=pixels@4"]) == 2
    assert "Score with the features pixels@5" in capsys.readouterr().err
    assert main([*saving, "--image_size=16"]) == 0
    assert main(["score", "real.npz", "fake.npz"]) == 2
    assert "16×16 pixels, and the other side has 8×8" in capsys.readouterr().err


def test_a_score_names_its_split_and_gives_what_real_images_score(capsys):
    for split, levels in (("train", range(0, 200, 10)), ("val", range(102, 202, 5))):
        pathlib.Path("both", split).mkdir(parents=True)
        for index, level in enumerate(levels):
            Image.new("L", (8, 8), level).save(f"both/{split}/{index}.png")
    flags = ["fake.npz", "--features=pixels@1"]
    result = scored(capsys, "both", *flags, "--save=both.npz")
    assert result["fd_real"] == scored(capsys, "both", "both/val", flags[1])["fd"] > 0.01
    assert (result["split"], result["floor"]) == (
        "train",
        "20 val images against the same reference",
    )
    assert scored(capsys, "both", *flags, "--split=val")["split"] == "val"
    assert scored(capsys, "both.npz", *flags)["split"] == "train"
    assert scored(capsys, "both/val", *flags)["split"] == "all"

    assert main(["score", "both", *flags]) == 0
    out = capsys.readouterr().out
    assert f"fd_pixels_1_real: {result['fd_real']:.6g}\n" in out and "split: train\n" in out


def test_a_damaged_held_out_split_does_not_stop_a_score(capsys):
    pathlib.Path("both/val").mkdir(parents=True)
    pathlib.Path("both/val/0.png").write_text("not a picture")
    pathlib.Path("real").rename("both/train")
    assert main(["score", "both", "fake.npz", "--features=pixels"]) == 0
    out, err = capsys.readouterr()
    assert "split: train" in out and "cannot use the val split" in err


def test_samples_that_are_nan_get_no_score(capsys):
    samples = np.zeros((20, 8, 8, 1), np.float32)
    samples[17, 3] = np.nan
    np.save("nan.npy", samples)
    assert main(["score", "real", "nan.npy", "--features=pixels"]) == 2
    assert "NaN" in capsys.readouterr().err


def test_features_of_unknown_origin_need_their_name(capsys):
    np.save("flat.npy", np.load("fake.npz")["arr_0"].reshape(20, 64) / 255)
    assert main(["score", "fake.npz", "--features=pixels", "--save=saved.npz"]) == 0
    np.savez("pytorch_fid.npz", mu=np.zeros(2048), sigma=np.zeros((2048, 2048), bool))
    np.savez("adm.npz", **np.load("pytorch_fid.npz"), mu_s=[0], sigma_s=[[1]])
    for sides in "flat.npy fake.npz", "saved.npz flat.npy", "pytorch_fid.npz adm.npz":
        assert main(["score", *sides.split()]) == 2
        assert "--features=inception" in capsys.readouterr().err
    assert scored(capsys, "flat.npy", "fake.npz", "--features=pixels")["fd"] < 1e-6


def test_samples_that_are_named_after_test_images_are_all_read(capsys):
    pathlib.Path("edits/test").mkdir(parents=True)
    for index, image in enumerate(np.load("fake.npz")["arr_0"]):
        Image.fromarray(image[..., 0]).save(f"edits/test/{index}.png")
    assert scored(capsys, "real", "edits", "--features=pixels@5")["fd"] == pytest.approx(1, 1e-5)


def test_counts_choose_subsets_by_the_seed(capsys):
    flags = ["real", "fake.npz", "--features=pixels", "--real_count=10", "--fake_count=5"]
    first, again, other = (scored(capsys, *flags, f"--seed={seed}") for seed in (0, 0, 1))
    assert (first["real_count"], first["fake_count"]) == (10, 5)
    assert first["fd"] == again["fd"] != other["fd"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("real", "Give the samples"),
        ("real absent.npz", "no data at"),
        ("real fake.npz --metrics=fid", "FID is 'fd'"),
        ("real fake.npz --metrics=fd,precison", "Did you mean 'precision'"),
        ("real fake.npz --metrics=is", "needs Inception's logits"),
        ("real fake.npz --metrics=recall --k=20", "more than 20 images"),
        ("real fake.npz --k=0", "at least 1"),
        ("real fake.npz --fake_count=21", "that many images in FAKE"),
        ("features.npy fake.npz", "5 wide, and the other side's are 64"),
        ("real features.npy --image_size=8 --metrics=is", "needed for is"),
        ("fake.npz --save=./fake.npz", "would overwrite"),
        ("real --image_size=8 --save=fake.npz", "exists and holds no statistics"),
    ],
)
def test_bad_input_exits_with_2(capsys, arguments, message):
    assert main(["score", *arguments.split(), "--features=pixels"]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out
