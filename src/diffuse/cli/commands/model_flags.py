"""The flags of the commands that use a trained model. Defining them imports nothing heavy."""

import argparse
import dataclasses
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.diffusion.sampling import Sampler
    from diffuse.diffusion.solvers import Solver
    from diffuse.models.model import Model


def add_to(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that choose a model."""
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a run folder, a folder made by export or import, or a Hugging Face repository",
    )
    add("--step", type=int, help="a run's checkpoint (default: the newest)")
    add(
        "--ema",
        help="a run's weight average by name, `none` for the weights as trained, or a relative "
        "length such as 0.08 to rebuild from snapshots (default: the first average)",
    )
    add(
        "--allow_imports",
        action="store_true",
        help="let model.json name classes from outside diffuse, and import them",
    )


def add_examples(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", metavar="IMAGES", help="an image, a .npy of examples, or anything aux.data takes")
    add("--split", default="train", help="the part of a data set to read: train, val, test or all")
    add("--source_column", help="a table's column of paired images (default: conditioning_image)")
    add("--caption_column", help="a table's column of captions (default: text or caption)")
    add("--label_column", help="the column that gives classes, or folders, or none")
    add("--all_images", action="store_true", help="read files named like masks as images too")
    add("--turn_masks", choices=["True", "False"], help="rotate masks by their images' EXIF tag")
    add("--ignore_labels", action="store_true", help="use the null class, not the data's labels")
    add("--batch_size", type=int, help="examples at once (default: up to 32 for each device)")


def add_sampling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="PATH",
        help="a new folder (a file for each sample), .png (a grid), .npz (samples in arr_0, labels "
        "in arr_1, prompts in texts) or .npy (the solver's float output, not decoded). Also .csv "
        "for points and series, .gif and .mp4 for video, and .txt for tokens",
    )
    add("--show_classes", action="store_true", help="write its class below each tile of a grid")
    add("--seed", type=int, default=0, help="decides each sample's noise, with its index")
    add("--noise", metavar="FILE.npy", help="unit Gaussian start noise, a row for each sample")
    add("--temperature", type=float, help="for tokens: divides the logits (default: the model's)")
    add_sampler(parser)


def add_sampler(parser: argparse.ArgumentParser, title: str = "sampler") -> None:
    add = parser.add_argument_group(f"{title} (default: the model's)").add_argument
    solvers = "euler, heun, euler_maruyama, ddim, ddpm, dpmpp_2m, dpmpp_2m_sde, flow_map or churn"
    solvers += "; for tokens, unmask, unmask_confident or unmask_redraw"
    interval: dict[str, Any] = {"type": _interval, "metavar": "LOW,HIGH"}
    add("--solver", help=f"{solvers}; or your own, as module:Class")
    add("--steps", type=int, help="solver steps")
    add("--guidance", type=float, help="guidance scale; 1 is none")
    add("--guidance_channels", type=int, metavar="N", help="guide only the first N channels")
    add("--guidance_interval", **interval, help="only at these timesteps")
    add("--guidance_on", type=_names, metavar="A,B", help="conditions by name, such as label,text")
    add("--internal_guidance", type=float, metavar="SCALE", help="from an early head; 1 is none")
    add("--internal_guidance_interval", **interval, help="only at these timesteps")

    add = parser.add_argument_group("autoguidance").add_argument
    add("--guide", metavar="MODEL", help="a weaker model to guide away from")
    add("--guide_step", type=int, help="the guide's checkpoint; without --guide, of the same run")


def add_conditions(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("conditions (each repeats to fill the count)").add_argument
    add("--labels", help="class numbers or names such as 0,3 (default: all)")
    add("--source", metavar="PATH", help="an image, a folder of them, or a .npy")
    add("--mask", metavar="PATH", help="the same, of class maps or of masks, white where to sample")
    add(
        "--redraw",
        choices=["white", "black", "transparent", "opaque"],
        help="the part of a mask to sample anew (default: white, or a hole erased from a photo)",
    )
    add(
        "--pair_by",
        choices=["name", "order"],
        default="name",
        help="how folders of images, masks and sources are paired (default: name)",
    )
    add("--white", type=_positive, help="the images' value for white, such as 4095 for 12 bits")
    add("--vector", metavar="0.5,2", help="one vector, in the data's own units")
    add("--vectors", metavar="FILE.npy", help="a vector in each row")
    add(
        "--vector_columns",
        type=_names,
        default=(),
        metavar="A,B",
        help="the names of the vectors' numbers, in your order (default: the model's)",
    )
    add(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="a caption, or the first tokens; may be repeated",
    )
    add("--prompts", metavar="FILE", help="a text file with a prompt on each line")
    add("--negative_prompt", metavar="TEXT", help="guide away from it, not from the empty caption")
    add("--cut_prompts", action="store_true", help="cut a prompt that is too long for the model")
    add(
        "--input",
        action="append",
        type=_assignment,
        default=[],
        metavar="NAME=VALUES",
        help="any input of a condition, as numbers with commas between or as FILE.npy; give it "
        "once for each name",
    )


def input_paths(args: argparse.Namespace) -> list[str]:
    """Returns the files and folders that give conditions."""
    paths = [args.source, args.mask, args.vectors, args.prompts]
    for name, text in args.input:
        paths.append(text if name in ("source", "mask") or text.lower().endswith(".npy") else None)
    return list(filter(None, paths))


def model(args: argparse.Namespace) -> "Model":
    from diffuse.models.loading import load

    return load(args.model, step=args.step, ema=args.ema, allow_imports=args.allow_imports)


def guide(args: argparse.Namespace) -> "Model | None":
    from diffuse.models.loading import load

    if not args.guide and args.guide_step is None:
        return None
    return load(args.guide or args.model, step=args.guide_step, allow_imports=args.allow_imports)


def sampler(args: argparse.Namespace, model: "Model") -> "Sampler":
    chosen = model.sampler(
        solver=solver(args),
        steps=args.steps,
        guidance=args.guidance,
        guidance_channels=args.guidance_channels,
        guidance_interval=args.guidance_interval,
        guidance_on=args.guidance_on,
        internal_guidance=args.internal_guidance,
        internal_guidance_interval=args.internal_guidance_interval,
    )
    if vars(args).get("temperature") is None:
        return chosen
    own: Any = chosen.solver
    if not hasattr(own, "temperature"):
        raise UserError(
            "--temperature is for the solvers of tokens. For a condition of that name, give "
            "--input temperature=VALUE."
        )
    return dataclasses.replace(
        chosen, solver=dataclasses.replace(own, temperature=args.temperature)
    )


def solver(args: argparse.Namespace) -> "Solver | str | None":
    is_own = isinstance(args.solver, str) and ":" in args.solver
    return _own_solver(args.solver) if is_own else args.solver


def _own_solver(text: str) -> "Solver":
    from diffuse.cli import own_code

    solver: Solver = own_code.imported("--solver", text)
    if not (hasattr(solver, "step") and hasattr(solver, "init") and isinstance(solver, Hashable)):
        raise UserError(
            f"--solver={text} is no solver. Make it a frozen dataclass that subclasses "
            "diffuse.diffusion.Solver, with a method `step`."
        )
    return solver


def _interval(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give two timesteps, such as 0,0.7, not {text!r}"
        ) from None
    return low, high


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or not value:
        raise argparse.ArgumentTypeError(f"give NAME=VALUE, such as temperature=280, not {text!r}")
    return name.strip(), value


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"give a positive number, not {text!r}")
    return float(text)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))
