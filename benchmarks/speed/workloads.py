"""What throughput.py asks of both sides. It needs only the standard library."""

import json
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.common.timing import Job, seconds_of

CLASSES, GUIDANCE, DECAY, LEARNING_RATE = 10, 2.0, 0.999, 1e-4
ANSWER = "answer: "
"""Starts each line that a side answers with, since libraries print too."""
Row = dict[str, Any]

CIFAR_UNET = {
    "sample_size": 32,
    "block_out_channels": [128, 256, 256, 256],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "norm_eps": 1e-6,
    "num_class_embeds": 11,
}
"""The U-Net of google/ddpm-cifar10-32 with a table of classes, as diffusers configures it."""
_UNET_FLOPS = 12_440_000_000
"""Of one image's forward pass, with direct convolutions. Winograd's need fewer."""


class Shape(NamedTuple):
    """A network, and the work that is timed on it.

    Attributes:
        unet: It is `CIFAR_UNET`, and not a DiT.
        rounded: Only training is timed: ours with bfloat16 matmuls, and the peer under autocast.
        updates: Training queues this many before it waits for the device, as a real run would.
        seconds: Each timing repeats its job for at least this long.
    """

    size: int
    channels: int
    patch: int
    width: int
    depth: int
    heads: int
    batch: int
    dtype: str = "float32"
    updates: int = 1
    sample_steps: int = 4
    seconds: float = 0.7
    unet: bool = False
    rounded: bool = False

    @property
    def works(self) -> tuple[str, ...]:
        return ("train",) if self.rounded else ("sample", "train")

    def images(self, work: str) -> int:
        """Guidance fills half of a sampling batch with the branch that has no label."""
        return self.batch * self.updates if work == "train" else self.batch // 2

    def passes(self, work: str) -> int:
        """The backward pass has two matmuls for each one of the forward pass."""
        return 3 * self.updates if work == "train" else self.sample_steps

    def flops(self, work: str) -> int:
        """The FLOPs in the matmuls of one piece of work."""
        if self.unet:
            return _UNET_FLOPS * self.batch * self.passes(work)
        tokens, values = (self.size // self.patch) ** 2, self.patch**2 * self.channels
        block = (12 * tokens + 6) * self.width**2 + 2 * tokens**2 * self.width
        forward = 2 * (self.depth * block + 2 * tokens * values * self.width)
        return forward * self.batch * self.passes(work)

    def matmul_side(self, platform: str) -> int:
        """The side of the square matrices whose matmul gives the machine's rate."""
        return min(2048 if platform == "cpu" else 8192, 16 * self.width)


SHAPES = {
    "small": Shape(28, 1, 4, 128, 6, 4, 64),
    "s2": Shape(32, 4, 2, 384, 12, 6, 8),
    "small16": Shape(28, 1, 4, 128, 6, 4, 64, rounded=True),
    "s2_16": Shape(32, 4, 2, 384, 12, 6, 8, rounded=True),
    "unet": Shape(32, 3, 1, 128, 0, 0, 8, sample_steps=2, unet=True),
    "b2": Shape(32, 4, 2, 768, 12, 12, 128, "bfloat16", updates=8, sample_steps=16),
    "xl2": Shape(32, 4, 2, 1152, 28, 16, 32, "bfloat16", updates=8, sample_steps=16),
    "toy": Shape(8, 4, 2, 16, 2, 2, 4, "bfloat16", updates=2, sample_steps=2, seconds=0.01),
}


def row_or_error(measure: Callable[..., Row], *arguments: object, **settings: object) -> Row:
    """Returns the settings with their figures, or with an error such as a lack of memory."""
    try:
        return settings | measure(*arguments, **settings)
    except Exception as error:
        traceback.print_exc()
        return settings | {"error": f"{type(error).__name__}: {error}".partition("\n")[0][:300]}


def serve(platform: str, jobs: dict[str, Job], peak_bytes: Callable[[], int]) -> None:
    """Says what it offers. Then each line of stdin names a job, and how long to repeat it."""
    print(ANSWER + json.dumps({"platform": platform, "jobs": list(jobs)}), flush=True)

    def timed(name: str, at_least: float) -> Row:
        return {"seconds": seconds_of(jobs[name], at_least), "peak_bytes": peak_bytes()}

    for line in sys.stdin:
        print(ANSWER + json.dumps(row_or_error(timed, *json.loads(line))), flush=True)
