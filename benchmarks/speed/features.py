"""Times every feature, by its command and from Python, at a usual size and at ten times that.

    python -m benchmarks.speed.features [--features=sample,edit] [--photos=DATA] [--clock=processor]

Each command is a process of its own, and both calls from Python share one. The compilation cache
starts empty, so the first to need a program compiles it, and the rest trace it and read it.
Start-up is the time in imports. `bare` is the time of the same evaluations or updates in a plain
loop. Work includes loading and saving, and all that a sweep's workers do. Some features download
DINOv2, T5 or an autoencoder. A new one needs an entry in `FEATURES`.
"""

import argparse
import contextlib
import importlib
import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import diffuse
from benchmarks.common import commands, phases, timing

FACTORS = (1, 10)
SIZE, PHOTOS, FIRST_STEPS = (24, 32), "photos_500", 1
FEATURES_NAME, VAE = "dinov2-small@56", "stabilityai/sd-vae-ft-ema"
Lap = dict[str, float]


class Feature(NamedTuple):
    """`{n}` stands for the size. Whatever is written goes to `out`.

    Attributes:
        inputs: The files that it reads, which `feature_inputs.make` makes.
        python: The same work, for a size.
        bare: Takes `feature_networks`, and returns the jobs whose times add up to one unit's.
        start: A folder that `out` starts as a copy of.
    """

    usual: int
    unit: str
    command: str
    inputs: tuple[str, ...]
    python: Callable[[int], object] | None = None
    bare: Callable[[ModuleType], list[tuple[timing.Job, float]]] | None = None
    start: str | None = None


RUN = PHOTOS, "run"
ARRAYS = (*RUN, "arrays_{n}")
OF_THE_RUN = {"aux.data": PHOTOS, "aux.image_size": SIZE}
KINDS = "points", "series", "volumes", "video"
ON_THE_RUN = {"aux.data": PHOTOS, "aux.base": "run"}


def flags(overrides: dict[str, object]) -> str:
    return shlex.join(f"--cfg.{path}={value}" for path, value in overrides.items())


def training(config: str, overrides: dict[str, object], usual: int = 10) -> Feature:
    return Feature(
        usual,
        "steps",
        f"train --cfg={config} {flags(overrides)} --workdir=out --stop_at={{n}}",
        RUN if "aux.base" in overrides else (PHOTOS,),
        lambda n: diffuse.train(config, None, "out", overrides | {"stop_after_steps": n}),
        lambda networks: [networks.updates(config, overrides)],
    )


def given(n: int, name: str) -> Any:
    path = pathlib.Path(f"arrays_{n}/{name}")
    return np.load(path) if path.suffix == ".npy" else path.read_text().splitlines()


def sampling(model: str, **files: str) -> Feature:
    """`files` are those of each input."""
    inputs = (f"--{name}{'s' * (name == 'prompt')}=arrays_{{n}}/{f}" for name, f in files.items())
    return Feature(
        16,
        "images",
        f"sample {model} --num={{n}} {' '.join(inputs)} --out=out",
        (*(ARRAYS if files else RUN), model),
        lambda n: diffuse.load(model).sample(n, **{k: given(n, f) for k, f in files.items()}),
        lambda networks: [networks.sampling(model)],
    )


def prepare(n: int, **options: Any) -> None:
    from diffuse import data

    data.prepare(data.open_dataset(f"photos_{n}", image_size=SIZE), "out", **options)


FEATURES = {
    "train": training("dit", OF_THE_RUN),
    "resume": training("dit", OF_THE_RUN)._replace(
        command="train --resume=out --stop_at={n}", inputs=RUN, start="run"
    ),
    "lora": training("lora", ON_THE_RUN),
    "finetune": training("finetune", ON_THE_RUN),
    "distill": training("distill", ON_THE_RUN, usual=2),
    "detcon": training("detcon", {"aux.data": PHOTOS}, usual=4),
    "slots": training("isa", {"aux.data": PHOTOS}),
    **{kind: training(kind, {}) for kind in KINDS},
    "sweep": Feature(
        10,
        "steps of 2 points",
        f"train --cfg=dit {flags(OF_THE_RUN)} --sweep=sweep.py --workdir=out --stop_at={{n}}",
        (PHOTOS, "sweep.py"),
        bare=lambda networks: [networks.updates("dit", OF_THE_RUN)] * 2,
    ),
    "report": Feature(3, "runs", "report runs_{n}", (*RUN, "runs_{n}")),
    "sample": sampling("run"),
    "sample:text": sampling("text", prompt="prompts.txt")._replace(
        bare=lambda networks: [networks.sampling("text"), networks.text_encoder()]
    ),
    "sample:paired": sampling("paired", source="grey.npy"),
    "sample:map": sampling("map", mask="maps.npy"),
    "sample:superres": sampling("superres", source="small.npy"),
    "sample:inpaint": sampling("inpaint", source="images.npy", mask="holes.npy"),
    "sample:vector": sampling("vector", vectors="vectors.npy"),
    "sample:latents": sampling("latents")._replace(
        usual=2, bare=lambda networks: [networks.sampling("latents"), networks.decoder()]
    ),
    "edit": Feature(
        4,
        "images",
        "edit run arrays_{n}/images.npy --mask=arrays_{n}/holes.npy --out=out",
        ARRAYS,
        lambda n: diffuse.load("run").edit(given(n, "images.npy"), mask=given(n, "holes.npy")),
        lambda networks: [networks.sampling("run", steps=32, gradients=2)],
    ),
    "restore": Feature(
        4,
        "images",
        "restore run arrays_{n}/small.npy --operator=downsample:4 --noise_std=0.05 --out=out",
        ARRAYS,
        lambda n: diffuse.load("run").restore(
            given(n, "small.npy"), diffuse.operators.Downsample(4), 0.05
        ),
        lambda networks: [networks.evaluations(diffuse.load("run"), 32, gradients=2)],
    ),
    "forecast": Feature(
        10,
        "leads of 8 members",
        "forecast forecaster kuramoto_sivashinsky:count=1 --leads={n} --out=out/forecast.npz",
        ("forecaster",),
        lambda n: diffuse.load("forecaster").forecast("kuramoto_sivashinsky:count=1", n),
        # Heun's two evaluations, in each of 8 steps.
        lambda networks: [networks.evaluations(diffuse.load("forecaster"), 8 * 16)],
    ),
    "invert": Feature(
        4,
        "images",
        "",
        ARRAYS,
        lambda n: diffuse.load("run").invert(given(n, "images.npy")),
        # A guess, and three corrections by Heun's two evaluations.
        lambda networks: [networks.evaluations(diffuse.load("run"), 16 * 7)],
    ),
    "likelihood": Feature(
        4,
        "images",
        "likelihood run arrays_{n}/images.npy",
        ARRAYS,
        lambda n: diffuse.load("run").log_likelihood(given(n, "images.npy")),
        lambda networks: [networks.evaluations(diffuse.load("run"), 32 * 4, gradients=1)],
    ),
    "score": Feature(
        50,
        "images a side",
        f"score photos_{{n}} arrays_{{n}}/images.npy --features={FEATURES_NAME} "
        "--metrics=fd,kid,precision,recall",
        ("photos_{n}", "arrays_{n}"),
        bare=lambda networks: [networks.features()] * 2,
    ),
    "fid": Feature(
        50,
        "samples",
        "train --resume=out --eval_names=fid --cfg.aux.eval_samples={n} "
        "--cfg.evals.fid.num_real={n}",
        RUN,
        bare=lambda networks: [networks.sampling("run"), *[networks.features()] * 2],
        start="run",
    ),
    "prepare": Feature(
        500, "images", "prepare photos_{n} out --image_size=24x32", ("photos_{n}",), prepare
    ),
    "prepare:latents": Feature(
        7,
        "images",
        f"prepare photos_{{n}} out --image_size=24x32 --codec={VAE}",
        ("photos_{n}",),
        bare=lambda networks: [networks.encoder()],
    ),
    "export": Feature(10, "M weights", "export ddpm_{n} out", ("ddpm_{n}",)),
    "export:diffusers": Feature(
        10, "M weights", "export ddpm_{n} out --format=diffusers", ("ddpm_{n}",)
    ),
    "import": Feature(10, "M weights", "import pipeline_{n} out", ("ddpm_{n}",)),
}


def clear(feature: Feature) -> None:
    """Leaves a run nothing of the one before, apart from compiled programs."""
    for folder in ("out", "cache"):
        shutil.rmtree(folder, ignore_errors=True)
    if feature.start:
        shutil.copytree(feature.start, "out")


def in_python(clock: str, name: str) -> None:
    """Prints the laps of the calls from Python, and the bare seconds of one unit."""
    stopwatch, feature, laps = phases.Stopwatch(phases.CLOCKS[clock]), FEATURES[name], []
    diffuse.configure()
    for factor in FACTORS if feature.python else ():
        clear(feature)
        feature.python(feature.usual * factor)
        laps.append(stopwatch.lap())
    networks = importlib.import_module("benchmarks.speed.feature_networks")
    jobs = feature.bare(networks) if feature.bare else []
    seconds = timing.medians({job: job for job, _ in jobs}, 3, 0.1, phases.CLOCKS[clock])
    print(json.dumps([laps, sum(seconds[job] / units for job, units in jobs)]))


def child(module: str, function: str, *arguments: str) -> str:
    """Calls a function in a new process, and returns the last line that it printed."""
    code = f"import sys, {module} as it; it.{function}(*sys.argv[1:])"
    caches = {"DIFFUSE_CACHE": "cache", "JAX_COMPILATION_CACHE_DIR": "compiled"}
    environment = {name: os.path.abspath(path) for name, path in caches.items()}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-P", "-c", code, *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, env=commands.environment() | environment
    )
    if done.returncode:
        sys.exit(f"{done.stderr}This failed: {function} {shlex.join(arguments)}")
    return done.stdout.rstrip().rpartition("\n")[2]


def measure(name: str, photos: str, clock: str) -> None:
    """Prints the feature's rows."""
    feature, laps = FEATURES[name], dict[str, list[Lap]]()
    sizes = [feature.usual * factor for factor in FACTORS]
    inputs = dict.fromkeys(path.format(n=n) for path in feature.inputs for n in sizes)
    if missing := [path for path in inputs if not os.path.exists(path)]:
        child("benchmarks.speed.feature_inputs", "make", photos, *missing)
    for n in sizes if feature.command else ():
        clear(feature)
        arguments = shlex.split(feature.command.format(n=n))
        lap = child("benchmarks.common.phases", "of_command", clock, *arguments)
        laps.setdefault("command", []).append(json.loads(lap))
    bare = 0.0
    if feature.python or feature.bare:
        found = child("benchmarks.speed.features", "in_python", clock, name)
        laps["Python"], bare = json.loads(found)
    for interface, pair in laps.items():
        if pair:
            size = f"{feature.usual} {feature.unit}"
            print(row([name, size, interface], pair, [bare * n for n in sizes]), flush=True)


def row(titles: list[str], laps: Sequence[Lap], bare: Sequence[float]) -> str:
    cells = [" / ".join(f"{lap[phase]:.1f}" for lap in laps) for phase in phases.PHASES]
    if any(bare):
        cells += [" / ".join(f"{s:.1f}" for s in bare), f"{laps[-1][phases.WORK] / bare[-1]:.2f}"]
    else:
        cells += ["", ""]
    cells.append(" / ".join(f"{lap['peak'] / 1e6:.0f}" for lap in laps))
    return f"| {' | '.join(titles + cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--features", default=",".join(FEATURES), help="Default: %(default)s.")
    parser.add_argument("--photos", default="scenes", help="The data that inputs are cut from.")
    parser.add_argument("--clock", choices=phases.CLOCKS, default="wall")
    args = parser.parse_args()
    names = args.features.split(",")
    if unknown := [name for name in names if name not in FEATURES]:
        parser.error(f"There is no feature {unknown[0]!r}. Choose from {', '.join(FEATURES)}.")
    photos = os.path.abspath(args.photos) if os.path.exists(args.photos) else args.photos
    titles = ["feature", "usual size", "through", *phases.PHASES, "bare", "work ÷ bare", "peak MB"]
    print("Seconds at the usual size / at ten times that. The ratio is at ten times.\n")
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in names:
            measure(name, photos, args.clock)


if __name__ == "__main__":
    main()
