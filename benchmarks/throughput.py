"""Images a second in training and sampling, beside the faster of eager and compiled PyTorch.

    python benchmarks/throughput.py [--shapes=small,s2] [--rounds=7] [--peer_python=PATH] [--json]

Both sides train the same DiT in float32 with AdamW and a weight average, and sample with guided
Euler steps. Each runs in a process of its own, and they take turns. On a CPU the peer runs both
with and without diffuse's allocator settings. Nothing here needs Kauldron, and the peer needs only
PyTorch and the C++ compiler that `torch.compile` calls.
"""

import argparse
import contextlib
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from workloads import SAMPLE_STEPS, SHAPES, product_side

HERE = pathlib.Path(__file__).absolute().parent
# What diffuse.runtime sets through mallopt.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(2**24),
    "MALLOC_ARENA_MAX": "1",
}


class Side:
    """A process that times the jobs it is given."""

    def __init__(self, name: str, process: "subprocess.Popen[str]") -> None:
        self.name, self._process = name, process
        offer = self._answer()
        self.platform, self.jobs = offer["platform"], offer["jobs"]

    def seconds(self, job: str) -> float:
        print(job, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"The {self.name} side stopped, for the reason above.")
        return json.loads(line)


@contextlib.contextmanager
def started(name: str, command: list[Any], environment: dict[str, str]) -> Iterator[Side]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        yield Side(name, process)


def median_seconds(sides: list[Side], work: str, rounds: int) -> dict[tuple[Side, str], float]:
    jobs = [(s, job) for s in sides for job in s.jobs if job.split()[0] in (work, "product")]
    # The first round compiles, and is dropped.
    timings = [{(side, job): side.seconds(job) for side, job in jobs} for _ in range(rounds + 1)]
    return {key: statistics.median(timing[key] for timing in timings[1:]) for key in jobs}


def compare(name: str, rounds: int, peer_python: str) -> Iterator[dict[str, Any]]:
    shape, peer = SHAPES[name], [peer_python, HERE / "torch_side.py", name]
    path = os.pathsep.join(filter(None, [str(HERE.parent / "src"), os.environ.get("PYTHONPATH")]))
    # JAX would otherwise take most of a GPU's memory from the peer.
    environment = {"PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, HERE / "jax_side.py", name]
        ours = stack.enter_context(started("diffuse", command, environment))
        sides = [ours, stack.enter_context(started("PyTorch", peer, {}))]
        if ours.platform != sides[1].platform:
            sys.exit(
                f"JAX found a {ours.platform} and PyTorch a {sides[1].platform}. Give a "
                "--peer_python whose PyTorch is built for the same device."
            )
        if ours.platform == "cpu":
            kept = started("PyTorch keeping memory", peer, KEEP_FREED_MEMORY)
            sides.append(stack.enter_context(kept))
        for work in ("train", "sample"):
            seconds = median_seconds(sides, work, rounds)
            products = {s.name: seconds.pop((s, "product")) for s in sides}
            gigaflops = {
                k: 2e-9 * product_side(ours.platform) ** 3 / s for k, s in products.items()
            }
            own, dense = seconds.pop((ours, work)), seconds.pop((ours, f"{work} products"))
            peers = {f"{side.name}, {job.split()[1]}": s for (side, job), s in seconds.items()}
            best = min(peers, key=peers.__getitem__)
            least = 1e-9 * shape.operations(work) / max(gigaflops.values())
            yield {
                "shape": name,
                "work": work,
                "ratio": peers[best] / own,
                "ceiling": peers[best] / dense,
                "platform": ours.platform,
                "ours": shape.images(work) / own,
                "peer": shape.images(work) / peers[best],
                "best_peer": best,
                "peers": {key: shape.images(work) / s for key, s in peers.items()},
                "product_gigaflops": gigaflops,
                "share": least / own,
                "peer_share": least / peers[best],
            }


def show(results: list[dict[str, Any]]) -> None:
    print(f"Images a second on a {results[0]['platform']}. A sample takes {SAMPLE_STEPS} steps.")
    print("In brackets: the share of the best measured rate of a large matrix product.")
    print("The ceiling is the ratio if all but XLA's products for the dense layers took no time.")
    for row in results:
        print("\n{shape} {work}: ratio {ratio:.2f}, ceiling {ceiling:.2f}".format(**row))
        print("  {:34}{ours:9.2f} ({share:.0%})".format("diffuse", **row))
        for name, rate in row["peers"].items():
            print(f"  {name:34}{rate:9.2f} ({row['share'] * rate / row['ours']:.0%})")
        rates = (f"{name} {rate:.0f}" for name, rate in row["product_gigaflops"].items())
        print(f"  GFLOP/s of the product: {', '.join(rates)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", default="small,s2", help="Any of: small, s2.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer_python", default=sys.executable, help="A Python with PyTorch.")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    names = args.shapes.split(",")
    if not set(names) <= set(SHAPES) or args.rounds < 1:
        parser.error(f"--shapes takes any of {', '.join(SHAPES)}, and --rounds at least 1.")
    probe = [args.peer_python, "-c", "import torch"]
    if not shutil.which(args.peer_python) or subprocess.run(probe, capture_output=True).returncode:
        parser.error(f"{args.peer_python} cannot import torch. Install it, or set --peer_python.")
    results = [row for name in names for row in compare(name, args.rounds, args.peer_python)]
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        show(results)


if __name__ == "__main__":
    main()
