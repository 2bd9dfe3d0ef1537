"""All that a GPU has to show, in one command of under ten minutes.

    python -m benchmarks.speed.accelerator [--data=photos.npz] [--out=DIR] [--parts=blocks] [--json]
    python -m benchmarks.speed.accelerator --quick    # every part at toy size, on a CPU

It needs neither TensorFlow nor a network. Each part runs in a process of its own, with a fraction
of the time that is left, so one that fails or hangs costs only its own rows. DIR/results.json is
rewritten after every row. The exit status is 1 if any row has an error: among them, a step that
skips an update, and a run that ends early or does not learn.
"""

import argparse
import contextlib
import json
import math
import os
import pathlib
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.common import commands
from benchmarks.speed.throughput import compare, has_torch, on_one_gpu
from benchmarks.speed.workloads import SHAPES, Row

# The machine is left half a minute to start this command and to end its last part.
SECONDS = 570
_SECONDS_TO_END = 5
_GRID = 64
_QUEUED = 32
CONFIGS = ("dit", "photos", "flow", "ddpm", "edm")
"""They need no download and no condition but a class, and their loss falls as they learn."""
_MOST_LOSS_LEFT = 0.75
_TOY_RUN = {
    "num_train_steps": 40,
    "log_metrics_every": 10,
    "aux.image_size": 8,
    "aux.learning_rate": 1e-2,
    "aux.sample_steps": 2,
    "model.network.width": 16,
    "model.network.depth": 1,
    "model.network.heads": 2,
    "train_ds.limit": 256,
    "evals.samples.every": None,
}


# Each part imports what it needs itself. `throughput` must not let JAX claim the GPU.
def machine(order: argparse.Namespace) -> Iterator[Row]:
    import jax

    device = jax.devices()[0]
    yield {"platform": device.platform, "device": device.device_kind, "jax": jax.__version__}


def throughput(order: argparse.Namespace) -> Iterator[Row]:
    peer = order.peer_python if has_torch(order.peer_python) else None
    # Compiling the peer takes longer than all else that is quick.
    rounds, mode = (1, "eager") if order.quick else (3, "compiled")
    for row in compare(order.shape, rounds, peer, [mode]):
        yield row if peer else row | {"peer_skipped": f"{order.peer_python} has no PyTorch."}


def attention(order: argparse.Namespace) -> Iterator[Row]:
    from benchmarks.speed import attention as kernels

    yield from kernels.compare(order.quick)


def blocks(order: argparse.Namespace) -> Iterator[Row]:
    from benchmarks.speed import compile_time

    yield from compile_time.of_each_layout(SHAPES[order.shape])


def training(order: argparse.Namespace) -> Iterator[Row]:
    """A whole run of a shipped config, by the commands that a user gives."""
    from benchmarks.common import steps, timing
    from benchmarks.speed.jax_side import peak_bytes
    from diffuse.cli.main import main as diffuse
    from diffuse.runs import metrics

    run, export, grid = (f"{order.out}/{order.config}{end}" for end in ("", ".export", ".png"))
    fields = (_TOY_RUN if order.quick else {}) | ({"aux.data": order.data} if order.data else {})
    flags = [f"--cfg.{path}={value}" for path, value in fields.items()]
    start = time.perf_counter()
    if status := diffuse(["train", f"--cfg={order.config}", f"--workdir={run}", *flags]):
        sys.exit(status)
    row = {"seconds": time.perf_counter() - start, "peak_bytes": peak_bytes()}
    trainer = steps.trainer_of(order.config, fields | {"workdir": run})
    logs = [log for log in metrics.read(trainer.workdir) if log["collection"] == metrics.TRAIN]
    yield row | checked_run(logs, trainer.num_train_steps)

    rate = statistics.median(log["steps_per_second"] for log in logs)
    job = steps.updates(trainer, _QUEUED)
    bare = _QUEUED / timing.medians({"bare": job}, 3, 0 if order.quick else 0.3)["bare"]
    row = {"steps_per_second": rate, "images_per_second": rate * trainer.train_ds.batch_size}
    yield row | {"bare_steps_per_second": bare, "fraction_of_bare": rate / bare}

    for command in (["export", run, export], ["sample", export, f"--num={_GRID}", f"--out={grid}"]):
        if status := diffuse(command):
            sys.exit(status)
    yield {"export": export, "grid": grid}


def checked_run(logs: list[Row], steps: int) -> Row:
    """Returns a run's first and last loss, with an error unless it made every update and learnt."""
    last, losses = logs[-1], [log["loss"] for log in logs]
    if last["step"] != steps:
        return {"error": f"It ended at step {last['step']} of {steps}."}
    if last["skipped_updates"] or None in losses:
        return {"error": f"It skipped {last['skipped_updates']} updates that were not finite."}
    # One batch's loss is noisy, so the end is the mean of the last tenth.
    final = statistics.mean(losses[-math.ceil(len(losses) / 10) :])
    row = {"steps": steps, "first_loss": losses[0], "last_loss": final}
    if final > _MOST_LOSS_LEFT * losses[0]:
        row["error"] = f"The loss ended above {_MOST_LOSS_LEFT:.0%} of its first value."
    return row


PARTS = {part.__name__: part for part in (machine, throughput, attention, blocks, training)}


def run_part(settings: str, rows: str) -> None:
    """In a part's own process, appends its rows to a file."""
    order = argparse.Namespace(**json.loads(settings))
    for row in PARTS[order.part](order):
        # JSON has no NaN.
        if bad := [k for k, v in row.items() if isinstance(v, float) and not math.isfinite(v)]:
            row |= dict.fromkeys(bad) | {"error": f"Not finite: {', '.join(bad)}."}
        with open(rows, "a") as file:
            print(json.dumps(row), file=file)


class Stage(NamedTuple):
    """One process. It gets time in proportion to `weight`, and later ones get what it leaves."""

    part: str
    weight: float
    shape: str = ""
    config: str = ""

    @property
    def subject(self) -> dict[str, str]:
        """What its rows are about, if its part has several stages."""
        return {k: v for k, v in {"shape": self.shape, "config": self.config}.items() if v}

    @property
    def name(self) -> str:
        return "-".join([self.part, *self.subject.values()])


def stages(args: argparse.Namespace) -> list[Stage]:
    shapes = ["toy"] if args.quick else args.shapes
    every = [
        Stage("attention", 5),
        *(Stage("throughput", 13, shape) for shape in shapes),
        Stage("blocks", 10, shapes[0]),
        *(Stage("training", 9, config=config) for config in args.configs),
    ]
    return [stage for stage in every if stage.part in args.parts]


def rows_of(command: list[str], log: pathlib.Path, seconds: float) -> Iterator[Row]:
    """Yields the rows that a command appends to the file named by its added last argument.

    A failure is one more row. Nothing here blocks, since a hung driver can outlast even a kill.
    """
    end = time.monotonic() + seconds
    with tempfile.NamedTemporaryFile("r") as rows, open(log, "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            [*command, rows.name], env=on_one_gpu(), start_new_session=True, **streams
        )
        try:
            status, unread = None, ""
            while status is None and time.monotonic() < end:
                time.sleep(0.1)
                status = process.poll()
                *lines, unread = (unread + rows.read()).split("\n")
                yield from map(json.loads, lines)
        finally:
            end_group(process)
    if status is None:
        yield {"error": f"It was stopped after its {seconds:.0f} s. With --parts it gets longer."}
    elif status:
        last = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        yield {"error": f"It ended with status {status}. {log} ends: {last}"}


def end_group(process: "subprocess.Popen[bytes]") -> None:
    """Ends its children too, and waits for them to give the device's memory back."""
    end = time.monotonic() + _SECONDS_TO_END
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second.
        while time.monotonic() < end:
            os.killpg(process.pid, signal.SIGKILL)
            time.sleep(0.05)
            process.poll()


def run(args: argparse.Namespace) -> dict[str, list[Row]]:
    end, waiting, results = time.monotonic() + args.seconds, stages(args), {}

    def run_stage(stage: Stage, seconds: float) -> None:
        print(f"{stage.name}: at most {seconds:.0f} s", file=sys.stderr)
        order = json.dumps(vars(args) | {"part": stage.part} | stage.subject, default=str)
        command = commands.call(__spec__.name, run_part, order)
        for row in rows_of(command, args.out / f"{stage.name}.log", seconds):
            row = stage.subject | row
            results.setdefault(stage.part, []).append(row)
            (partial := args.out / ".results.json").write_text(json.dumps(results, indent=2) + "\n")
            partial.replace(args.out / "results.json")
            print(f"  {shown(row)}", file=sys.stderr if args.json else sys.stdout, flush=True)

    run_stage(Stage("machine", 0), min(args.seconds, 60))
    if not args.quick and results["machine"][0].get("platform") == "cpu":
        sys.exit("JAX found only a CPU. Install its GPU backend, or pass --quick.")
    while waiting:
        fraction = waiting[0].weight / sum(stage.weight for stage in waiting)
        run_stage(waiting.pop(0), fraction * max(end - time.monotonic(), 0))
    return results


def shown(value: object) -> str:
    if isinstance(value, dict):
        wrapped = {
            k: f"({shown(v)})" if isinstance(v, dict) else shown(v) for k, v in value.items()
        }
        return ", ".join(f"{key} {text}" for key, text in wrapped.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def parsed() -> argparse.Namespace:
    parts = [name for name in PARTS if name != "machine"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", help="For `training`. By default, the embedded Fashion-MNIST.")
    add("--out", default=time.strftime("runs/accelerator/%Y%m%d-%H%M%S"), help="A new folder.")
    add("--parts", default=",".join(parts), help="Those that run share all the time.")
    add("--shapes", default="b2,xl2", help="Of `throughput`. `blocks` takes the first.")
    add("--configs", help="Of `training`. By default dit and photos, and with --quick dit.")
    add("--seconds", type=float, default=SECONDS, help="For the whole command.")
    add("--peer_python", default=sys.executable, help="A Python with PyTorch.")
    add("--quick", action="store_true", help="Every part at toy size, on a CPU.")
    add("--json", action="store_true", help="Prints one object, with the rows of each part.")
    args = parser.parse_args()
    args.parts, args.shapes = args.parts.split(","), args.shapes.split(",")
    args.configs = (args.configs or ("dit" if args.quick else "dit,photos")).split(",")
    for flag, known in {"parts": parts, "shapes": SHAPES, "configs": CONFIGS}.items():
        if not set(getattr(args, flag)) <= set(known):
            parser.error(f"--{flag} takes any of {', '.join(known)}.")
    if not 0 < args.seconds < float("inf"):
        parser.error("--seconds must be above 0.")
    if args.data and not os.path.exists(os.path.expanduser(args.data)):
        parser.error(f"There is no file or folder {args.data}.")
    args.out = pathlib.Path(args.out).expanduser()
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out cannot be {args.out}: {error.strerror}.")
    if any(args.out.iterdir()):
        parser.error(f"{args.out} is not empty. Choose another --out.")
    return args


def main() -> None:
    args = parsed()
    if args.quick:
        os.environ.update(
            CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu", JAX_DISABLE_MOST_OPTIMIZATIONS="1"
        )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Unwinding ends the part.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    results = run(args)
    if args.json:
        print(json.dumps(results, indent=2))
    print(f"Results   {args.out / 'results.json'}", file=sys.stderr)
    sys.exit(any("error" in row for rows in results.values() for row in rows))


if __name__ == "__main__":
    main()
