"""The peer of throughput.py: the same network and the same work, in PyTorch."""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.common.timing import Job, peak_host_bytes
from benchmarks.speed.workloads import (
    CIFAR_UNET,
    CLASSES,
    DECAY,
    GUIDANCE,
    LEARNING_RATE,
    SHAPES,
    Shape,
    serve,
)


def frequencies(count: int) -> Tensor:
    return 10000.0 ** (-torch.arange(count) / count)


def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.first, self.second = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        values = self.modulation(condition).chunk(6, dim=-1)
        qkv = self.qkv(modulated(x, *values[:2])).unflatten(-1, (3, self.heads, -1))
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = torch.addcmul(x, values[2], self.out(mixed.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.first(modulated(x, *values[3:5])), approximate="tanh")
        return torch.addcmul(x, values[5], self.second(hidden))


class DiT(nn.Module):
    """Maps NHWC images to NHWC images."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, values = shape.width, shape.patch**2 * shape.channels
        self.patch, self.side = shape.patch, shape.size // shape.patch
        self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.label, self.patches = nn.Embedding(CLASSES + 1, width), nn.Linear(values, width)
        self.blocks = nn.ModuleList(Block(width, shape.heads) for _ in range(shape.depth))
        self.modulation, self.out = nn.Linear(width, 2 * width), nn.Linear(width, values)
        places = torch.cartesian_prod(torch.arange(self.side), torch.arange(self.side))
        row, column = places.T[..., None] * frequencies(width // 4)
        waves = [column.sin(), column.cos(), row.sin(), row.cos()]
        self.register_buffer("positions", torch.cat(waves, dim=-1), persistent=False)
        self.register_buffer("rates", frequencies(128), persistent=False)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        angles = t[:, None] * self.rates
        time = self.time(torch.cat([angles.cos(), angles.sin()], dim=-1))
        condition = functional.silu(time + self.label(labels))[:, None]
        batch, side, patch = len(x), self.side, self.patch
        split = x.reshape(batch, side, patch, side, patch, -1).transpose(2, 3)
        tokens = self.patches(split.reshape(batch, side**2, -1))
        tokens = tokens + self.positions.to(tokens.dtype)  # Under autocast, they stay in 16 bits.
        for block in self.blocks:
            tokens = block(tokens, condition)
        tokens = self.out(modulated(tokens, *self.modulation(condition).chunk(2, dim=-1)))
        return tokens.reshape(batch, side, side, patch, patch, -1).transpose(2, 3).reshape(x.shape)


class UNet(nn.Module):
    """diffusers' own, between NHWC images."""

    def __init__(self, layout: torch.memory_format) -> None:
        import diffusers

        super().__init__()
        self.layout = layout
        self.unet = diffusers.UNet2DModel(**CIFAR_UNET).to(memory_format=layout)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        x = x.movedim(-1, 1).contiguous(memory_format=self.layout)
        return self.unet(x, t, labels).sample.movedim(1, -1)


def guarded_step(optimizer: torch.optim.AdamW, loss: Tensor) -> Tensor:
    """Steps unless the loss or the gradient is not finite, and returns the gradient's norm.

    The fused optimiser reads `found_inf` on the device, as under `GradScaler`, so nothing waits.
    """
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in optimizer.param_groups[0]["params"]])
    optimizer.found_inf = (~(loss.isfinite() & norm.isfinite())).float()
    optimizer.step()
    return norm


def work(model: nn.Module, shape: Shape, device: str) -> dict[str, Job]:
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0, fused=True)
    averaged = []  # Until training fills it, the peak of memory is that of sampling.
    sizes = shape.batch, shape.size, shape.size, shape.channels
    images = torch.randint(256, sizes, device=device, dtype=torch.uint8)
    labels = torch.arange(shape.batch, device=device) % CLASSES

    def predict(*inputs: Tensor) -> Tensor:
        with torch.autocast(
            device, torch.bfloat16, enabled=shape.dtype == "bfloat16" or shape.rounded
        ):
            return model(*inputs).float()

    def update() -> None:
        data = images / 127.5 - 1
        t, noise = torch.randn(shape.batch, device=device).sigmoid(), torch.randn_like(data)
        shown = labels.masked_fill(torch.rand_like(t) < 0.1, CLASSES)
        predicted = predict(data.lerp(noise, t[:, None, None, None]), t, shown)
        guarded_step(optimizer, functional.mse_loss(predicted, noise - data))
        with torch.no_grad():
            torch._foreach_lerp_(averaged, weights, 1 - DECAY)

    def train() -> object:
        if not averaged:
            averaged.extend(tensor.detach().clone() for tensor in weights)
        for _ in range(shape.updates):
            update()
        return averaged[-1].cpu()

    @torch.inference_mode()
    def sample() -> object:
        half = shape.images("sample")
        x = torch.randn(half, *images.shape[1:], device=device)
        both = torch.cat([labels[:half], torch.full_like(labels[:half], CLASSES)])
        for step in range(shape.sample_steps):
            t = torch.full((shape.batch,), 1 - step / shape.sample_steps, device=device)
            strong, weak = predict(torch.cat([x, x]), t, both).chunk(2)
            x = x - weak.lerp(strong, GUIDANCE) / shape.sample_steps
        return (127.5 * x + 128).clamp(0, 255).byte().cpu()

    return {"train": train, "sample": sample}


def main(shape: Shape, modes: list[str]) -> None:
    device, platform = ("cuda", "gpu") if torch.cuda.is_available() else ("cpu", "cpu")
    if platform == "gpu":
        # JAX multiplies float32 matrices in TensorFloat-32 too.
        torch.set_float32_matmul_precision("high")
    sides, dtype = (shape.matmul_side(platform),) * 2, getattr(torch, shape.dtype)
    square = torch.randn(sides, device=device, dtype=dtype)
    jobs: dict[str, Job] = {"matmul": lambda: (square @ square)[0, 0].item()}
    for mode in modes:
        layout = torch.channels_last if mode == "channels_last" else torch.contiguous_format
        with torch.device(device):
            model = UNet(layout) if shape.unet else DiT(shape)
        # The blocks do nearly all the work, and share one compilation.
        for block in model.blocks if mode == "compiled" else ():
            block.compile(dynamic=False)
        jobs |= {f"{name} {mode}": job for name, job in work(model, shape, device).items()}
    serve(platform, jobs, torch.cuda.max_memory_allocated if device == "cuda" else peak_host_bytes)


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]], sys.argv[2:])
