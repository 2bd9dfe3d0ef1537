"""What people run today: diffusers' U-Net, with the recipe of its unconditional training example.

The example's network has 114 million weights, and would not leave its warm-up in a quarter of an
hour on a CPU. So this one has the same kinds of block, fewer and narrower, and takes the class.
"""

import pathlib

import diffusers
import numpy as np
import torch
from diffusers import optimization, training_utils

RATE = 1e-4
_BATCH, _WARM_UP, _SAVE_EVERY = 16, 500, 200


class Training:
    def __init__(self, data: dict[str, np.ndarray], steps: int, rate: float, seed: int) -> None:
        self._images, self._labels, self._seed = data["images"], data["labels"], seed
        torch.manual_seed(seed)
        self.unet = diffusers.UNet2DModel(
            in_channels=self._images.shape[-1],
            out_channels=self._images.shape[-1],
            block_out_channels=(32, 64, 64),
            down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
            num_class_embeds=len(data["class_names"]),
        ).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(self.unet.parameters(), rate, (0.95, 0.999), 1e-8, 1e-6)
        self._scheduler = diffusers.DDIMScheduler(timestep_spacing="trailing")
        self._optimizer, self._steps = optimizer, steps
        self._schedule = optimization.get_cosine_schedule_with_warmup(optimizer, _WARM_UP, steps)
        self._average = training_utils.EMAModel(self.unet.parameters(), use_ema_warmup=True)

    def update(self) -> None:
        torch.manual_seed(self._seed * 2**32 + self._schedule.last_epoch)
        rows = torch.randint(len(self._images), (_BATCH,)).numpy()
        clean = torch.from_numpy(self._images[rows] / np.float32(127.5) - 1).movedim(-1, 1)
        noise, t = torch.randn_like(clean), torch.randint(1000, (_BATCH,))
        labels = torch.from_numpy(self._labels[rows]).long()
        predicted = self.unet(self._scheduler.add_noise(clean, noise, t), t, labels).sample
        self._optimizer.zero_grad()
        torch.nn.functional.mse_loss(predicted, noise).backward()
        torch.nn.utils.clip_grad_norm_(self.unet.parameters(), 1.0)
        self._optimizer.step()
        self._schedule.step()
        self._average.step(self.unet.parameters())

    def finish(self, path: pathlib.Path) -> None:
        """Trains on from the state in `path`, and leaves the averaged weights in the network."""
        parts = self.unet, self._optimizer, self._schedule, self._average
        if path.exists():
            for part, state in zip(parts, torch.load(path), strict=True):
                part.load_state_dict(state)
        while (done := self._schedule.last_epoch + 1) <= self._steps:
            self.update()
            if done == self._steps or not done % _SAVE_EVERY:
                torch.save([part.state_dict() for part in parts], path.with_suffix(".partial"))
                path.with_suffix(".partial").rename(path)
        self._average.copy_to(self.unet.parameters())

    @torch.inference_mode()
    def sample(self, labels: np.ndarray, steps: int, eta: float) -> np.ndarray:
        torch.manual_seed(0)
        self._scheduler.set_timesteps(steps)
        samples = []
        for wanted in torch.from_numpy(labels).long().split(_BATCH):
            x = torch.randn(len(wanted), *self._images.shape[1:]).movedim(-1, 1)
            for t in self._scheduler.timesteps:
                # The example's DDPM steps follow the clipped image too.
                noise = self.unet(x, t, wanted).sample
                x = self._scheduler.step(noise, t, x, eta, use_clipped_model_output=True)[0]
            samples.append(x.movedim(1, -1))
        return (127.5 * torch.cat(samples) + 128).clamp(0, 255).byte().numpy()
