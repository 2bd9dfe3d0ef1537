"""Masked diffusion on a Markov chain, on sums, and on a text by characters.

    python -m benchmarks.quality.tokens FOLDER --text=shakespeare.txt

It keeps each result in FOLDER/results.json, and goes on from there.
"""

import argparse
import json
import math
import pathlib

import numpy as np

import diffuse
from benchmarks.common import commands
from benchmarks.quality.results import Ledger
from diffuse import data
from diffuse.data.sources import sums

_STATES, _CHAIN_LENGTH, _SAMPLES = 8, 16, 1000


def markov(folder: pathlib.Path, seed: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    moves = random.dirichlet(np.full(_STATES, 0.3), _STATES)
    start = np.linalg.matrix_power(moves, 1000)[0]
    rows = np.empty((104_000, _CHAIN_LENGTH), int)
    chances = np.tile(start, (len(rows), 1))
    for place in range(_CHAIN_LENGTH):
        rows[:, place] = random.multinomial(1, chances / chances.sum(1, keepdims=True)).argmax(1)
        chances = moves[rows[:, place]]
    train, test = rows[:100_000], rows[100_000:]
    np.save(folder / "chain.npy", train)
    np.save(folder / "chain_test.npy", test)
    overrides = {"aux.data": folder / "chain.npy", "num_train_steps": 600, "aux.batch_size": 64}
    run = folder / f"markov_{seed}"
    seconds = commands.train("tokens", run, overrides=overrides | {"seed": seed})
    rate = -start @ (moves * np.log2(moves)).sum(axis=1)
    own = np.log2(start[test[:, 0]]) + np.log2(moves[test[:, :-1], test[:, 1:]]).sum(axis=1)
    return _bound(run, folder / "chain_test.npy") | {
        "entropy": (-start @ np.log2(start) + (_CHAIN_LENGTH - 1) * rate) / _CHAIN_LENGTH,
        "chain_on_these_examples": -own.mean() / _CHAIN_LENGTH,
        "processor_seconds": seconds,
    }


def right_sums(folder: pathlib.Path, seed: int) -> dict[str, float]:
    seconds = commands.train("tokens", run := folder / f"sums_{seed}", overrides={"seed": seed})
    model, found = diffuse.load(run), {"processor_seconds": seconds}
    decode = model.description.kind.decode

    def texts(split: str) -> list[str]:
        examples = data.open_dataset("sums", kind="tokens", split=split)
        return list(map(decode, examples.read(range(len(examples)))["image"]))

    # With a step for each token, more steps change nothing for these.
    for solver, steps in ("unmask", 12), ("unmask", 4), ("unmask_confident", 12):
        samples = list(map(decode, model.sample(_SAMPLES, solver=solver, steps=steps)))
        found[f"right_{solver}_{steps}"] = np.mean(list(map(sums.is_right, samples)))
    samples, trained = list(map(decode, model.sample(_SAMPLES))), set(texts("train"))
    found["right"] = np.mean(list(map(sums.is_right, samples)))
    found["distinct"] = len(set(samples)) / _SAMPLES
    found["at_least_1000"] = np.mean([text[8] == "1" for text in samples])
    found["in_training_data"] = np.mean([text in trained for text in samples])
    answers = model.sample(prompt=[text[:8] for text in texts("val")[:_SAMPLES]], steps=4)
    found["held_out_prompts_right"] = np.mean([sums.is_right(decode(row)) for row in answers])
    return found | _bound(run, "sums", split="val", num=_SAMPLES) | {"entropy": math.log2(1e6) / 12}


def prose(folder: pathlib.Path, seed: int, path: pathlib.Path) -> dict[str, float]:
    text = path.read_text()
    cut = len(text) * 9 // 10
    (folder / "text").mkdir(exist_ok=True)
    (folder / "text/train.txt").write_text(text[:cut])
    (folder / "text/test.txt").write_text(text[cut:])
    run, overrides = folder / f"prose_{seed}", {"aux.data": folder / "text", "seed": seed}
    seconds = commands.train("tokens:prose", run, overrides=overrides)
    return _bound(run, folder / "text/test.txt", steps=4) | {"processor_seconds": seconds}


def _bound(run: pathlib.Path, examples: object, **flags: object) -> dict[str, float]:
    found = json.loads(commands.run("likelihood", run, examples, "--json", **{"steps": 8} | flags))
    return {key: found[key] for key in ("bits_per_token", "standard_error", "count")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--text", type=pathlib.Path, help="its last tenth is held out")
    parser.add_argument("--parts", default="markov,sums,prose")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    parts = {"markov": (markov,), "sums": (right_sums,), "prose": (prose, args.text)}
    if not set(chosen := args.parts.split(",")) <= set(parts) or (
        "prose" in chosen and not args.text
    ):
        parser.error("give --parts from markov, sums and prose, and --text for prose.")
    (folder := args.folder.absolute()).mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder / "results.json")
    for name in chosen:
        measure, *more = parts[name]
        for seed in range(args.seeds):
            found = ledger.once(f"{name}, seed {seed}", measure, folder, seed, *more)
            print(f"| {name} | {seed} | {', '.join(f'{k} {v:.4g}' for k, v in found.items())} |")


if __name__ == "__main__":
    main()
