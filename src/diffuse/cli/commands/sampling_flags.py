"""The flags that say how a model is sampled, shared by `sample` and `edit`."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from diffuse.diffusion.sampling import Sampler
    from diffuse.models.model import Model


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampler (default: the model's own)").add_argument
    solvers = "euler, heun, euler_maruyama, ddim, ddpm, dpmpp_2m, dpmpp_2m_sde, flow_map or churn"
    add("--solver", help=solvers)
    add("--steps", type=int, help="solver steps")
    add("--guidance", type=float, help="guidance scale; 1 is none")
    add("--guidance_channels", type=int, metavar="N", help="guide only the first N channels")
    add("--guidance_interval", type=_interval, metavar="LOW,HIGH", help="guide only at these times")
    add("--guidance_on", metavar="A,B", help="of label, source, mask, vector and text")

    add = parser.add_argument_group("internal guidance (default: the model's own)").add_argument
    add("--internal_guidance", type=float, metavar="SCALE", help="from an early head; 1 is none")
    add(
        "--internal_guidance_interval",
        type=_interval,
        metavar="LOW,HIGH",
        help="only at these times",
    )

    add = parser.add_argument_group("autoguidance").add_argument
    add("--guide", metavar="MODEL", help="a weaker model to guide away from")
    add("--guide_step", type=int, help="the guide's checkpoint; without --guide, of the same run")


def sampler(args: argparse.Namespace, model: "Model") -> "Sampler":
    return model.sampler(
        solver=args.solver,
        steps=args.steps,
        guidance=args.guidance,
        guidance_channels=args.guidance_channels,
        guidance_interval=args.guidance_interval,
        guidance_on=args.guidance_on and [name.strip() for name in args.guidance_on.split(",")],
        internal_guidance=args.internal_guidance,
        internal_guidance_interval=args.internal_guidance_interval,
    )


def guide(args: argparse.Namespace) -> "Model | None":
    from diffuse.models.loading import load

    if not args.guide and args.guide_step is None:
        return None
    return load(args.guide or args.model, step=args.guide_step, allow_imports=args.allow_imports)


def _interval(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give two times, such as 0,0.7, not {text!r}") from None
    return low, high
