"""One small model of a Markov chain's text, through every command."""

import json

import numpy as np
import pytest
from kauldron import konfig

import diffuse
from diffuse import kinds
from diffuse.cli.main import main
from diffuse.runs import metrics

pytestmark = pytest.mark.end_to_end
LETTERS, LENGTH = "ab\n", 8
MOVES = np.array([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])
ENTROPY = (np.log2(3) - (LENGTH - 1) * MOVES[0] @ np.log2(MOVES[0])) / LENGTH
SMALL = {"model.network.width": 32, "model.network.heads": 2, "model.network.depth": 1}


def chain(count, seed):
    steps = np.random.default_rng(seed).choice(3, count, p=MOVES[0])
    return "".join(LETTERS[n] for n in steps.cumsum() % 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "chain.txt").write_text(chain(40_000, 0))
    (folder / "other.txt").write_text(chain(8_000, 1))
    overrides = SMALL | {"aux.length": LENGTH, "num_train_steps": 400, "aux.batch_size": 48}
    diffuse.train("tokens", folder / "chain.txt", folder / "run", overrides)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    diffuse.load(folder / "run").export(folder / "export")
    return diffuse.load(folder / "export")


@pytest.fixture(autouse=True)
def loaded_once(folder, model, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("diffuse.models.loading.load", lambda *_, **__: model)


def printed(capsys, command):
    capsys.readouterr()
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_bound_is_just_above_the_entropy(capsys):
    found = printed(capsys, "likelihood run other.txt --steps=8")
    error = found["standard_error"]
    assert error == pytest.approx(np.std(found["per_image"], ddof=1) / 1000**0.5)
    assert ENTROPY - 2 * error < found["bits_per_token"] < ENTROPY + 0.1 and error < 0.02


def test_the_run_has_the_held_out_bound_and_its_samples_as_text(folder):
    (row,) = (row for row in metrics.read(folder / "run") if row["collection"] == "bound")
    assert abs(row["bits_per_token"] - ENTROPY) < 0.05 + 3 * row["standard_error"] < 0.15
    text = (folder / "run/samples/000000400.samples.txt").read_text()
    assert text.startswith("=== sample 1 ===\n") and text.count("=== sample") == 16


def test_every_output_holds_the_same_samples_and_is_scored(folder, model, capsys):
    expected, scores = model.sample(16), []
    for out in "a.txt", "a.npz", "a.npy", "each":
        assert main(["sample", "run", "--num=16", f"--out={out}"]) == 0
        scores.append(printed(capsys, f"score other.txt {out} --kind=tokens --length=8"))
    assert main(["sample", "run", "--num=16", "--out=a.png"]) == 0
    np.testing.assert_array_equal(np.load("a.npz")["arr_0"], expected, strict=True)
    assert (folder / "each/000003.txt").read_text() == model.description.kind.decode(expected[3])
    assert all(each == scores[0] for each in scores) and scores[0]["bigram_error"] < 0.2
    assert printed(capsys, "score other.txt a.txt") == scores[0]

    (folder / "x.txt").write_text("aab\nabb\n")
    (folder / "y.txt").write_text("aab\naaa\n")
    found = printed(capsys, "score x.txt y.txt")
    errors = [found[name] for name in kinds.Tokens.metrics]
    assert errors == pytest.approx([1 / 3, 1 / 2, 1 / 2])


def test_a_prompt_and_the_kept_tokens_stay_and_decide_the_rest(folder, model):
    kind = model.description.kind
    assert (
        main(["sample", "run", "--prompt=bba", "--num=16", "--temperature=0", "--out=p.npz"]) == 0
    )
    texts = list(map(kind.decode, np.load("p.npz")["arr_0"]))
    assert all(text.startswith("bba") for text in texts)
    assert sum(text[3] == "b" for text in texts) >= 12

    (folder / "gaps.txt").write_text("aa\naaa\na")
    assert main(["edit", "run", "gaps.txt", "--mask=1,4", "--num=16", "--out=e.npz"]) == 0
    edited, given = np.load("e.npz")["arr_0"], kind.encode("aa\naaa\na")
    assert (np.delete(edited == given, [1, 4], axis=1)).all()
    assert (edited[:, 1] == kind.encode("b")).mean() > 0.8
    assert 0.02 < (model.edit("aa\naaa\na", strength=0.25, num=16) != given).mean() < 0.3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample --prompt=abc", "The prompt holds 'c', which is outside the vocabulary"),
        ("sample --prompt=ababababa", "The prompt has 9 tokens, and a sample has 8"),
        ("sample --solver=heun", "The solver heun removes Gaussian noise"),
        ("sample --noise=negative.npy", "start noise has no meaning"),
        ("edit negative.npy --mask=1", "the token -1, which is negative"),
        ("edit other.txt --mask=7:9", "must be positions below 8"),
        ("edit other.txt --mask=1 --prompt=a", "A prompt begins a new sample"),
        ("edit other.txt --upscale=2", "`upscale` enlarges images"),
        ("restore negative.npy --operator=identity", "Restoring has no meaning for this model"),
        ("export no --format=diffusers", "the kind of example 'Tokens'"),
        ("export no --format=onnx", "An ONNX export has no solver for tokens"),
    ],
)
def test_commands_refuse_what_has_no_meaning(command, message, capsys, monkeypatch):
    # A plain install would first ask for the `onnx` extra.
    monkeypatch.setattr("diffuse.convert.exporting.require_extra", lambda *_: None)
    np.save("negative.npy", -np.ones((2, LENGTH), np.float32))
    name, *flags = command.split()
    assert main([name, "export", *flags, *["--out=no.txt"] * (name != "export")]) == 2
    assert message in capsys.readouterr().err


def test_python_refuses_what_has_no_meaning(model):
    tokens = np.zeros((2, LENGTH), int)
    for call, message in [
        (lambda: model.invert(tokens), "Inverting has no meaning"),
        (lambda: model.sample(reward=lambda x: x.sum(1)), "A reward has no meaning"),
        (lambda: model.log_likelihood(tokens + 3), "the token 3, which is outside the vocabulary"),
        (lambda: diffuse.score("other.txt", "other.txt", metrics="fd"), "fd has no meaning"),
    ]:
        with pytest.raises(diffuse.UserError, match=message):
            call()


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("series", {"train_ds.kind": "tokens", "aux.data": "sums:count=9"}, "is for continuous"),
        ("tokens", {"train_ds.kind": "series", "aux.data": "lorenz:count=9"}, "is for tokens"),
        ("series", {"aux.solver": "unmask", "aux.data": "lorenz:count=9"}, "unmask is for tokens"),
    ],
)
def test_a_config_whose_parts_do_not_fit_its_data_is_refused(config, overrides, message):
    with pytest.raises(diffuse.UserError, match=message):
        konfig.resolve(diffuse.load_config(config, SMALL | overrides | {"workdir": "no"})).check()
