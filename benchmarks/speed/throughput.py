"""Images a second in training and sampling, beside the faster of eager and compiled PyTorch.

    python -m benchmarks.speed.throughput [--shapes=small] [--rounds=7] [--peer_python=PATH]

Both sides train the same DiT with AdamW, an EMA and a guard against NaN, and sample with guided
Euler steps. The shape `unet` is the CIFAR-10 U-Net beside diffusers', which runs eagerly in both
memory layouts. Each side runs in a process of its own, in interleaved rounds. On a CPU the peer
runs both with and without diffuse's allocator settings. It needs only PyTorch and the C++ compiler
that `torch.compile` calls.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.common import commands
from benchmarks.speed.workloads import ANSWER, SHAPES, Row, Shape

# What `diffuse.configure` sets through mallopt.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(2**24),
    "MALLOC_ARENA_MAX": "1",
}


class Side:
    """A process that times the jobs it is given. Once it has a `failure`, that answers them all."""

    def __init__(self, name: str, process: "subprocess.Popen[str]") -> None:
        self.name, self._process = name, process
        self.platform, self.jobs, self.failure = None, [], None

    def hear_offer(self) -> None:
        offer = self.answer()
        self.platform, self.jobs = offer.get("platform"), offer.get("jobs", [])

    def ask(self, job: str, at_least: float) -> None:
        if not self.failure:
            with contextlib.suppress(BrokenPipeError):  # `answer` then finds that it has ended.
                os.write(self._process.stdin.fileno(), f"{json.dumps([job, at_least])}\n".encode())

    def answer(self) -> Row:
        if not self.failure:
            for line in self._process.stdout:
                if ANSWER in line:
                    return json.loads(line.partition(ANSWER)[2])
            self.failure = f"It ended with status {self._process.wait()}."
        return {"error": self.failure}


Answers = dict[tuple[Side, str], Row]


@contextlib.contextmanager
def started(name: str, command: list[Any], environment: dict[str, str]) -> Iterator[Side]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield Side(name, process)
        finally:
            process.kill()


def on_one_gpu() -> dict[str, str]:
    """The environment of the sides. diffuse would use every GPU, and the peer only one."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return commands.environment() | {"CUDA_VISIBLE_DEVICES": first}


def has_torch(python: str) -> bool:
    probe = [python, "-c", "import importlib.util as u; exit(not u.find_spec('torch'))"]
    return bool(shutil.which(python)) and not subprocess.run(probe, capture_output=True).returncode


def timed(sides: list[Side], work: str, shape: Shape, rounds: int) -> Answers:
    """Returns each job's median seconds and its side's peak of memory, or else its error."""
    jobs = [(s, job) for s in sides for job in s.jobs if job.split()[0] in (work, "matmul")]
    # The first calls compile, on all sides at once, and do not count.
    for side, job in jobs:
        side.ask(job, 0)
    answers = {(side, job): [side.answer()] for side, job in jobs}
    for _ in range(rounds):
        for (side, job), each in answers.items():
            if "error" not in each[-1]:
                side.ask(job, shape.seconds)
                each.append(side.answer())
    for _, *counted in answers.values():
        if counted and "error" not in counted[-1]:
            counted[-1]["seconds"] = statistics.median(answer["seconds"] for answer in counted)
    return {key: each[-1] for key, each in answers.items()}


def compare(
    name: str, rounds: int, peer_python: str | None, modes: Sequence[str] = ("eager", "compiled")
) -> Iterator[Row]:
    """Yields a row for sampling and one for training. What failed is in a row's `error`."""
    shape = SHAPES[name]
    modes = ("eager", "channels_last") if shape.unet else modes
    peer = [peer_python, "-m", "benchmarks.speed.torch_side", name, *modes]
    # JAX would take three quarters of a GPU's memory, or, if it took it bit by bit, scatter it.
    # It refuses to start when both names of this setting are given.
    half = on_one_gpu() | {"XLA_CLIENT_MEM_FRACTION": "0.5", "XLA_PYTHON_CLIENT_MEM_FRACTION": ""}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "benchmarks.speed.jax_side", name]
        sides = [ours := stack.enter_context(started("diffuse", command, half))]
        if peer_python:
            sides.append(stack.enter_context(started("PyTorch", peer, on_one_gpu())))
        ours.hear_offer()
        if peer_python and ours.platform == "cpu" and len(modes) > 1:
            kept = started("PyTorch keeping memory", peer, on_one_gpu() | KEEP_FREED_MEMORY)
            sides.append(stack.enter_context(kept))
        for side in sides[1:]:
            side.hear_offer()
            if ours.platform and side.platform not in (None, ours.platform):
                side.failure = (
                    f"It found a {side.platform}, and JAX a {ours.platform}. Give a --peer_python "
                    "whose PyTorch is built for the same device."
                )
        for work in shape.works:
            row = {"shape": name, "work": work, "dtype": shape.dtype, "batch": shape.batch}
            answers = timed(sides, work, shape, rounds)
            row |= figures(shape, work, ours, {k: v for k, v in answers.items() if "seconds" in v})
            errors = {side.name: side.failure for side in sides if side.failure}
            errors |= {side.name: a["error"] for (side, _), a in answers.items() if "error" in a}
            if errors:
                row["error"] = " ".join(f"{name}: {text}" for name, text in errors.items())
            yield row


def figures(shape: Shape, work: str, ours: Side, answers: Answers) -> Row:
    """Returns those that follow from the jobs that ran."""
    seconds = {key: answer["seconds"] for key, answer in answers.items()}
    gigaflops = {
        side.name: 2e-9 * shape.matmul_side(side.platform) ** 3 / each
        for (side, job), each in seconds.items()
        if job == "matmul"
    }
    if not gigaflops:
        return {}
    least, images = 1e-9 * shape.flops(work) / max(gigaflops.values()), shape.images(work)
    row: Row = {"platform": ours.platform, "matmul_gigaflops": gigaflops}
    if taken := seconds.get((ours, work)):
        row |= {"ours": images / taken, "utilisation": least / taken}
        row["peak_bytes"] = answers[ours, work]["peak_bytes"]
    peers = {
        (side, job): f"{side.name}, {job.split()[1]}"
        for side, job in seconds
        if side is not ours and job != "matmul"
    }
    if peers:
        best = min(peers, key=seconds.__getitem__)
        row |= {"peer": images / seconds[best], "peer_utilisation": least / seconds[best]}
        row |= {"peer_peak_bytes": answers[best]["peak_bytes"], "best_peer": peers[best]}
        row["peers"] = {name: images / seconds[key] for key, name in peers.items()}
        for key, job in (("ratio", work), ("ceiling", f"{work} matmuls")):
            if (ours, job) in seconds:
                row[key] = seconds[best] / seconds[ours, job]
    return row


def show(results: list[Row]) -> None:
    print(f"Images a second on a {results[0]['platform']}.")
    print("In brackets: the fraction of the best measured FLOP/s of a large matmul.")
    print("The ceiling is the ratio if all but XLA's matmuls for the dense layers took no time.")
    for row in results:
        ratios = (f"{key} {row[key]:.2f}" for key in ("ratio", "ceiling") if key in row)
        print(f"\n{row['shape']} {row['work']}: {', '.join(ratios)}")
        print("  {:34}{ours:9.2f} ({utilisation:.0%})".format("diffuse", **row))
        for name, rate in row["peers"].items():
            print(f"  {name:34}{rate:9.2f} ({row['utilisation'] * rate / row['ours']:.0%})")
        rates = (f"{name} {rate:.0f}" for name, rate in row["matmul_gigaflops"].items())
        print(f"  GFLOP/s of the matmul: {', '.join(rates)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", default="small,s2,unet", help=f"Any of: {', '.join(SHAPES)}.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer_python", default=sys.executable, help="A Python with PyTorch.")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    names = args.shapes.split(",")
    if not set(names) <= set(SHAPES) or args.rounds < 1:
        parser.error(f"--shapes takes any of {', '.join(SHAPES)}, and --rounds at least 1.")
    if not has_torch(args.peer_python):
        parser.error(f"{args.peer_python} cannot import torch. Install it, or set --peer_python.")
    results = []
    for name in names:
        for row in compare(name, args.rounds, args.peer_python):
            if "error" in row:
                sys.exit(row["error"])
            results.append(row)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        show(results)


if __name__ == "__main__":
    main()
