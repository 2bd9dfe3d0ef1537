"""Images a second in training and sampling, beside eager PyTorch (diffusers' DiT).

    python benchmarks/throughput.py [--shapes=small,s2] [--rounds=7] [--json]

Each side runs in its own process, with the same allocator settings, and they take turns. Both
train in float32 with AdamW and a weight average, and sample with guided Euler steps. It needs the
`peers` extra, and does not need Kauldron.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

# The peer's environment need not have diffuse installed.
sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "src"))

CLASSES, SAMPLE_STEPS, GUIDANCE, DECAY = 10, 4, 2.0, 0.999
Work = dict[str, Callable[[], object]]


class Shape(NamedTuple):
    size: int
    channels: int
    patch: int
    width: int
    depth: int
    heads: int
    batch: int


SHAPES = {"small": Shape(28, 1, 4, 128, 6, 4, 64), "s2": Shape(32, 4, 2, 384, 12, 6, 8)}


def ours(shape: Shape) -> Work:
    from diffuse import runtime

    runtime.configure()
    import jax
    import numpy as np
    import optax

    from diffuse import diffusion, nn
    from diffuse.optim import averages
    from diffuse.tasks.generation import Generation

    sizes = {name: getattr(shape, name) for name in ("patch", "width", "depth", "heads")}
    task = Generation(
        network=nn.DiT(**sizes, num_classes=CLASSES, null_class=True, dtype="float32"),
        sampler=diffusion.Sampler("euler", SAMPLE_STEPS, guidance=diffusion.Guidance(GUIDANCE)),
        image_shape=(shape.size, shape.size, shape.channels),
        class_names=tuple(map(str, range(CLASSES))),
    )
    images = np.random.default_rng(0).integers(256, size=(shape.batch, *task.image_shape))
    batch = {"image": images.astype(np.uint8), "label": np.arange(shape.batch) % CLASSES}
    optimizer = optax.adamw(1e-4, weight_decay=0)

    @jax.jit
    def start() -> tuple:
        params = task.init(jax.random.key(0), batch)["params"]
        return 0, params, optimizer.init(params), averages.start(params)

    def update(state: tuple, batch: dict) -> tuple:
        step, params, moments, averaged = state
        key = jax.random.fold_in(jax.random.key(0), step)
        rngs = {"default": key, "dropout": key}
        gradient = jax.grad(lambda p: task.apply({"params": p}, batch, rngs=rngs)["loss"].mean())
        updates, moments = optimizer.update(gradient(params), moments, params)
        params = optax.apply_updates(params, updates)
        averaged = averages.update(averages.EMA(DECAY), averaged, params, step + 1)
        return step + 1, params, moments, averaged

    state, compiled = start(), jax.jit(update, donate_argnums=0)

    def train() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, batch))

    def sample() -> object:
        return task.trained(state[-1]).sample(shape.batch // 2, batch_size=shape.batch // 2)

    return {"train": train, "sample": sample}


def peer(shape: Shape) -> Work:
    import torch
    from diffusers import DiTTransformer2DModel

    from diffuse import runtime

    runtime.keep_freed_memory()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = DiTTransformer2DModel(
        num_attention_heads=shape.heads,
        attention_head_dim=shape.width // shape.heads,
        in_channels=shape.channels,
        num_layers=shape.depth,
        sample_size=shape.size,
        patch_size=shape.patch,
        num_embeds_ada_norm=CLASSES,
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)
    averaged = [weights.detach().clone() for weights in model.parameters()]
    data = torch.rand(shape.batch, shape.channels, shape.size, shape.size, device=device)
    labels = torch.arange(shape.batch, device=device) % CLASSES

    def train() -> object:
        t, noise = torch.randn(shape.batch, device=device).sigmoid(), torch.randn_like(data)
        predicted = model.train()(data.lerp(noise, t[:, None, None, None]), t, labels).sample
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(predicted, noise - data).backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(averaged, list(model.parameters()), 1 - DECAY)
        return averaged[-1].cpu()

    @torch.inference_mode()
    def sample() -> object:
        half = shape.batch // 2
        x = torch.randn_like(data[:half])
        both = torch.cat([labels[:half], torch.full_like(labels[:half], CLASSES)])
        for step in range(SAMPLE_STEPS):
            t = torch.full((shape.batch,), 1 - step / SAMPLE_STEPS, device=device)
            strong, weak = model.eval()(torch.cat([x, x]), t, both).sample.chunk(2)
            x = x - weak.lerp(strong, GUIDANCE) / SAMPLE_STEPS
        return x.cpu()

    return {"train": train, "sample": sample}


def serve(side: str, shape: Shape) -> None:
    """Times each piece of work that the parent names on stdin."""
    work = {"ours": ours, "peer": peer}[side](shape)
    for line in sys.stdin:
        run, repeats = work[line.strip()], 0
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 1:
            run()
            repeats += 1
        print(elapsed / repeats, flush=True)


def compare(name: str, rounds: int, peer_python: str) -> list[dict]:
    workers = {
        side: subprocess.Popen(
            [python, __file__, f"--serve={side}", f"--shapes={name}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for side, python in (("ours", sys.executable), ("peer", peer_python))
    }

    def seconds(side: str, work: str) -> float:
        print(work, file=workers[side].stdin, flush=True)
        answer = workers[side].stdout.readline()
        if not answer:
            sys.exit(f"The {side} side stopped. The peer needs: pip install '.[peers]'")
        return float(answer)

    results = []
    try:
        for work, images in (("train", SHAPES[name].batch), ("sample", SHAPES[name].batch // 2)):
            # The first round compiles, and is dropped.
            timings = [{side: seconds(side, work) for side in workers} for _ in range(rounds + 1)]
            rates = {s: images / statistics.median(t[s] for t in timings[1:]) for s in workers}
            ratio = rates["ours"] / rates["peer"]
            results.append({"shape": name, "work": work, **rates, "ratio": ratio})
    finally:
        for worker in workers.values():
            worker.communicate()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", default="small,s2", help="Any of: small, s2.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer_python", default=sys.executable, help="A Python with PyTorch.")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = args.shapes.split(",")
    if not set(names) <= set(SHAPES) or args.rounds < 1:
        parser.error(f"--shapes takes any of {', '.join(SHAPES)}, and --rounds at least 1.")
    if args.serve:
        return serve(args.serve, SHAPES[args.shapes])
    results = [row for name in names for row in compare(name, args.rounds, args.peer_python)]
    if args.json:
        return print(json.dumps(results, indent=2))
    print(f"Images a second; a sample takes {SAMPLE_STEPS} guided steps.")
    print(f"{'shape':8}{'work':8}{'diffuse':>10}{'PyTorch':>10}{'ratio':>8}")
    for row in results:
        print("{shape:8}{work:8}{ours:10.2f}{peer:10.2f}{ratio:8.2f}".format(**row))


if __name__ == "__main__":
    main()
