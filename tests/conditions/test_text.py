"""Text to image: from captioned files to samples, and what a model does with prompts."""

import json
import pathlib
import shutil

import numpy as np
import pytest
import tiny_t5
from PIL import Image
from reference_run import losses

import diffuse
from diffuse import conditions, data
from diffuse.cli.main import main
from diffuse.data.field_statistics import FieldSurvey
from diffuse.data.sources import captioned_shapes

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures/text_v1.zip"
COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
MARKUP = "<script>alert(1)</script> 猫 🙂"
SMALL = {"aux.image_size": 4, "aux.batch_size": 16, "aux.learning_rate": 0.02, "aux.max_tokens": 6}
SMALL |= {"model.network.width": 16, "model.network.depth": 1, "model.network.heads": 1}
# A velocity passes on every value of a patch, and these 12 fit the width.
SMALL |= {"model.network.patch": 2}
SMALL |= {"model.network.text_depth": 0, "aux.sample_steps": 4, "num_train_steps": 200}
SMALL |= {"aux.checkpoint_every": 200, "evals.samples.num_samples": 3, "train_ds.hold_out": 0}


def train(home, run, *more):
    given = SMALL | {"aux.data": home / "data", "aux.text_encoder": home / "t5"}
    flags = [f"--cfg.{path}={value}" for path, value in given.items()]
    return main(["train", "--cfg=text", f"--workdir={run}", *flags, *more])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Plain colours with two captions each, an encoder, and a run on them."""
    home = tmp_path_factory.mktemp("text")
    tiny_t5.write(home / "t5")
    (home / "data").mkdir()
    for name, colour in COLOURS.items():
        Image.new("RGB", (4, 4), colour).save(home / f"data/{name}.png")
        more = f"{MARKUP}\n" * (name == "red")
        (home / f"data/{name}.txt").write_text(f"{name}\na {name} square\n{more}", "utf-8")
    assert train(home, home / "run", f"--cfg.evals.samples.prompts={('red', MARKUP)}") == 0
    return home


def sample(model, out, *flags):
    return main(["sample", str(model), f"--out={out}", *flags])


def colours(images):
    return images.mean(axis=(1, 2))


def test_each_caption_draws_its_picture_and_stays_with_it(home, tmp_path):
    prompts = ["blue", "a red square", "green"]
    (tmp_path / "prompts.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-16"))
    flags = f"--prompts={tmp_path / 'prompts.txt'}", "--guidance=1"
    for out in ("out.npz", "folder"):
        assert sample(home / "run", tmp_path / out, *flags) == 0
        written = data.open_dataset(tmp_path / out, channels=3, extra_fields=["text"]).read(
            range(3)
        )
        assert written["text"].tolist() == [(prompt,) for prompt in prompts]
        wanted = [COLOURS[name] for name in ("blue", "red", "green")]
        np.testing.assert_allclose(colours(written["image"]), wanted, atol=25)
    assert sample(home / "run", tmp_path / "grid.png", *flags, "--show_prompts") == 0
    assert Image.open(tmp_path / "grid.png").width == 2 * 121 + 1


def test_prompts_are_read_in_any_encoding_and_cut_on_request(home, tmp_path):
    prompts = ["赤い四角形が左上にあります", "青い丸を描いてください", "a red square " * 4 + "a"]
    (tmp_path / "prompts.txt").write_bytes("\n".join(prompts).encode("shift_jis"))
    flags = f"--prompts={tmp_path / 'prompts.txt'}", "--guidance=1", "--cut_prompts"
    assert sample(home / "run", tmp_path / "out.npz", *flags) == 0
    assert np.load(tmp_path / "out.npz")["texts"].tolist() == prompts


def test_guidance_moves_away_from_the_empty_caption_or_the_negative_prompt(home):
    model, x = diffuse.load(home / "run"), np.zeros((1, 4, 4, 3), "f")
    red, blue, empty = (model.denoise(x, 0.95, prompt=text) for text in ("red", "blue", " "))
    assert np.abs(blue - empty).max() > 0.1
    for weak, negative in ((empty, None), (blue, "blue")):
        guided = model.denoise(x, 0.95, prompt="red", negative_prompt=negative, guidance=3)
        np.testing.assert_allclose(guided, weak + 3 * (red - weak), atol=1e-4)


def test_the_report_shows_prompts_as_text(home):
    assert (home / "run/samples/000000200.txt").read_text("utf-8") == f"red\n{MARKUP}\nred\n"
    assert main(["report", str(home / "run")]) == 0
    page = (home / "run/report.html").read_text("utf-8")
    assert "&lt;script&gt;alert(1)&lt;/script&gt; 猫 🙂" in page and "<script>alert" not in page


def test_captions_are_chosen_alike_on_resuming_and_their_losses_told(home, tmp_path, capfd):
    run = tmp_path / "run"
    assert train(home, run, "--stop_at=100", "--cfg.evals={}") == 0
    told = capfd.readouterr().err
    assert "1 of 7 captions are cut at 6 tokens" in told
    assert main(["train", f"--resume={run}"]) == 0
    assert losses(run) == losses(home / "run")


def test_a_model_finds_its_encoder_on_another_machine_or_says_what_to_copy(home, tmp_path, capfd):
    moved, out = shutil.copytree(home / "run", tmp_path / "run"), tmp_path / "out.npz"
    record = json.loads((moved / "model.json").read_text())
    assert len(record["conditions"][0]["sha256"]) == 64
    record["conditions"][0]["encoder"] = "/not/on/this/machine"
    (moved / "model.json").write_text(json.dumps(record))
    assert sample(moved, out, "--prompt=red") == 2
    assert "copied into its folder, as text_encoder/" in capfd.readouterr().err
    tiny_t5.write(moved / "text_encoder", seed=1)
    assert sample(moved, out, "--prompt=red") == 2
    assert "is not the text encoder that the model was made with" in capfd.readouterr().err
    tiny_t5.write(moved / "text_encoder")
    assert sample(moved, out, "--prompt=red", "--prompt=a 猫", "--num=3", "--guidance=1") == 0
    assert "1 of 2 prompts hold 1 tokens" in capfd.readouterr().err
    np.testing.assert_allclose(colours(np.load(out)["arr_0"])[0], COLOURS["red"], atol=25)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs `prompt`"),
        (["--prompt=a", "--vector=1"], "takes `prompt` as text"),
        (["--prompt=a", "--prompts=a.txt"], "Keep one"),
        (["--prompts=a red square"], "use --prompt=TEXT"),
        (["--prompt=\udcff"], "not UTF-8"),
        (["--prompt=a", "--negative_prompt=b", "--guidance=1"], "needs guidance"),
        (["--prompt=a red square a red square a red square"], "pass --cut_prompts"),
        (["--prompt=a", "--show_prompts"], "--out=FILE.png"),
    ],
)
def test_bad_requests_are_told_the_fix(home, tmp_path, capfd, flags, message):
    assert sample(home / "run", tmp_path / "out.npz", *flags) == 2
    assert message in capfd.readouterr().err and not list(tmp_path.iterdir())


def test_a_test_run_needs_no_encoder(tmp_path):
    flags = [f"--cfg.{path}={value}" for path, value in SMALL.items()]
    flags += ["--cfg.aux.text_encoder=google/flan-t5-xxl", "--cfg.aux.data=synthetic:4x4x3:0"]
    assert main(["train", "--cfg=text", "--is_test", *flags, "--cfg.evals={}"]) == 0


def test_the_first_stored_text_model_and_tokens_give_what_they_gave(tmp_path):
    shutil.unpack_archive(FIXTURE, tmp_path)
    model, expected = diffuse.load(tmp_path / "model"), np.load(tmp_path / "expected.npz")
    found = model.sample(prompt=expected["prompts"].tolist())
    np.testing.assert_allclose(found, expected["samples"].astype(int), atol=1)

    shards = data.open_dataset(tmp_path / "shards", extra_fields=["text"])
    assert [own[0] for own in shards.read(range(2))["text"]] == expected["prompts"].tolist()
    (text,), (store,) = model.description.conditions, FieldSurvey(shards).token_stores
    encoded = text.opened().encode(expected["prompts"].tolist(), text.max_tokens)
    stored = store.read(expected["prompts"].tolist())
    for prompt, tokens in zip(expected["prompts"], encoded, strict=True):
        np.testing.assert_allclose(np.frombuffer(stored[prompt], "<f2"), tokens.ravel(), atol=2e-3)


def test_the_seed_chooses_among_an_images_captions():
    batch = {"text": np.array([("a", "b", "c")] * 300 + [()], object)}
    randoms = [np.random.default_rng(row) for row in range(301)]
    *chosen, missing = conditions.Text().from_data(batch, randoms)["prompt"]
    assert missing == "" and all(75 < chosen.count(text) < 125 for text in "abc")


def test_the_rule_reads_generated_shapes_whose_held_out_captions_are_new(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2])
    from benchmarks.quality.shape_reading import read_scene

    trained, held_out = (
        data.open_dataset("captioned_shapes", split=split, extra_fields=["text"]).read(range(72))
        for split in ("train", "val")
    )
    assert len(set(trained["text"])) == 72 and not set(trained["text"]) & set(held_out["text"])
    assert len(captioned_shapes.combinations(held_out=True)) == 48
    images = held_out["image"][:48:6]
    assert [read_scene(image).captions for image in images] == list(held_out["text"][:48:6])
    assert read_scene(np.maximum(images[0], images[0, ::-1, ::-1])) is None
    assert read_scene(images[0] * 0) is None
