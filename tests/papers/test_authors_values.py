"""Every array that the authors' code gave for seven methods, within 1e-4 of its largest value."""

import pathlib
import re

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util
from scipy import special

import diffuse
from diffuse import diffusion, nn
from diffuse.cli.main import main
from diffuse.convert import official_dit
from diffuse.convert.papers import import_checkpoint
from diffuse.models import inference, rae
from diffuse.models.autoencoders import open_codec
from diffuse.models.description import Description
from diffuse.nn.transformer import FinalLayer
from diffuse.pretrained.dinov2 import IMAGENET_MEAN, IMAGENET_STD
from diffuse.projects.slots.slot_attention import Frames, coordinates

ROOT = pathlib.Path(__file__).parents[2]
KEY = jax.random.key(0)
INPUTS = re.compile(
    r"forward_(x|t|span|label)|clean|noise|label|features|loss_(t|label|uniform)|time_normals"
    r"|drop_uniform|sample_(noise|label|step_noise)|decoder_tokens|latent.*|start_.*"
)


class Values:
    """A folder's arrays. It knows which inputs were read, and which outputs were compared."""

    def __init__(self, folder):
        self.folder, self.arrays = folder, dict(np.load(folder / "values.npz"))
        self.unchecked = set(self.arrays)

    def __getitem__(self, keys):
        if isinstance(keys, tuple):
            return [self[key] for key in keys]
        assert INPUTS.fullmatch(keys), f"{keys} is an output"
        self.unchecked.discard(keys)
        return self.arrays[keys]

    def check(self, **found):
        for key, array in found.items():
            assert_close(array, self.arrays[key], key)
            self.unchecked.discard(key)


def assert_close(found, expected, name):
    assert np.shape(found) == expected.shape, name
    np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max(), err_msg=name)


def imported(values, *flags):
    """Runs `diffuse import` on the folder's weights."""
    (file,) = values.folder.glob("weights.*")
    assert main(["import", str(file), "model", f"--format={values.folder.name}", *flags]) == 0
    return diffuse.load("model")


def sampled(values, *flags):
    """Runs `diffuse sample`, with the imported model's own solver, grid and guidance."""
    np.save("noise.npy", values["sample_noise"])
    labels = ",".join(map(str, values["sample_label"]))
    arguments = "--noise=noise.npy", f"--labels={labels}", "--out=x.npy"
    assert main(["sample", "model", *arguments, *flags]) == 0
    return np.load("x.npy")


def times_fed(model):
    process = model.description.process
    return process.clock(process.path, model.description.sampler.grid(process, 8)[:-1])


def forward_and_loss(values, model, objective, t):
    """Checks the forward pass, and returns the losses at our times `t`."""

    @jax.jit
    def run(params):
        network, process = model.description.bind(params), model.description.process
        given = values["clean"], values["loss_label"], jnp.asarray(t), values["noise"]
        forward = network(*values["forward_x", "forward_t", "forward_label"])
        return forward.prediction, objective.at(network, process, *given)

    prediction, losses = run(model.params)
    values.check(forward_out=prediction)
    return losses


def check_lightningdit(values, monkeypatch):
    model = imported(values)
    objective = diffusion.Denoising(direction_weight=1.0)
    losses = forward_and_loss(values, model, objective, 1 - values["loss_t"])
    mse = losses.logs["mse"]
    values.check(loss_mse=mse, loss_cosine=losses.loss - mse, loss=losses.loss.mean())
    values.check(sample_t=times_fed(model), sample_guided=sampled(values, "--steps=8"))


def check_repa(values, monkeypatch):
    model = imported(values, "--num_heads=4")
    description, process = model.description, model.description.process

    class Aligning(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, objective):
            batch = diffusion.Batch(*values["clean", "loss_label"], 1000, values["features"])
            aligned = diffusion.Aligned(objective, block=2, weight=0.5, projector_width=40)
            return aligned(description.bind(model.params), process, batch, KEY)

    def forward(network, process, batch, key):
        output = network(*values["forward_x", "forward_t", "forward_label"])
        return diffusion.Losses(jnp.zeros(4), {}, output)

    def denoising(network, process, batch, key):
        given = batch.data, batch.labels, *values["loss_t", "noise"]
        return diffusion.Denoising().at(network, process, *given)

    tensors = safetensors.numpy.load_file(values.folder / "weights.safetensors")
    projector = {
        f"projector_{index}": {"kernel": tensors[f"{at}.weight"].T, "bias": tensors[f"{at}.bias"]}
        for index, at in enumerate(f"projectors.0.{layer}" for layer in (0, 2, 4))
    }

    @jax.jit
    def run(variables):
        first, seen = Aligning().apply(variables, forward, capture_intermediates=True)
        projected = seen["intermediates"]["projector_2"]["__call__"][0]
        return first.output.prediction, projected, Aligning().apply(variables, denoising)

    prediction, projected, losses = run({"params": projector})
    values.check(forward_out=prediction, forward_projected=projected, loss=losses.loss.mean())
    values.check(loss_mse=losses.logs["mse"], loss_projection=-losses.logs["alignment"].mean())

    # `diffuse sample` would draw each step's noise itself. The last step uses none.
    sampler, fresh = description.sampler, np.insert(values["sample_step_noise"], 7, 1e3, axis=0)
    denoise = inference.guided(description, model.params, values["sample_label"], sampler)
    start = sampler.solver, sampler.grid(process, 8), values["sample_noise"]
    x = diffusion.sample(denoise, process, *start, lambda index: jnp.asarray(fresh)[index])
    values.check(sample_t=times_fed(model), sample_guided=x)


def ddt_weights(file, network):
    """Lays out patches, the MLP and RoPE's channels as RAE and our DiT do."""
    stored, tensors = safetensors.numpy.load_file(file), {}
    # Theirs alternate a pair that turns by column and one that turns by row.
    head = np.arange(16).reshape(4, 2, 2)[:, ::-1].swapaxes(0, 1).ravel()
    for name, x in stored.items():
        if name.endswith("embedder.proj.weight"):
            x = x.reshape(64, 4, 2, 2)
        elif name.startswith("final_layer.linear"):
            x = np.moveaxis(x.reshape(4, 4, *x.shape[1:]), 0, 1).reshape(x.shape)
        elif name.endswith("_norm.weight"):
            x = x[head]
        elif "qkv" in name:
            heads = x.reshape(3, 4, 16, 64)
            x = np.concatenate([heads[:2, :, head], heads[2:]]).reshape(x.shape)
        elif ".w1." in name:
            x = np.concatenate([x, stored[name.replace(".w1.", ".w3.")]])
        elif ".w3." in name:
            continue
        name = name.replace(".w1.", ".w12.").replace(".w2.", ".w3.")
        tensors[name.replace("modulation.0", "modulation.1")] = x
    return official_dit.arranged(tensors, network, 4)


def check_ddt(values, monkeypatch):
    shipped = diffuse.load_config("ddt:paper").model.network
    sizes = {"patch": 2, "width": 64, "depth": 2, "heads": 4, "head_width": 64, "head_heads": 4}
    options = {name: value for name, value in shipped.items() if not name.startswith("__")}
    network = nn.DiT(**options | sizes, num_classes=10, null_class=True)
    params = ddt_weights(values.folder / "weights.safetensors", network)

    @jax.jit
    def run(params):
        def watch(call, arguments, keywords, context):
            if isinstance(context.module, FinalLayer):
                conditions.append(arguments[1])
            return call(*arguments, **keywords)

        conditions, inputs = [], values["forward_x", "forward_t", "forward_label"]
        with flax.linen.intercept_methods(watch):
            output = network.apply({"params": params}, *inputs)
        # Our modulation layers hold the SiLU that their condition ends with.
        return output.prediction, jax.nn.silu(conditions[0])

    values.check(**dict(zip(("forward_out", "forward_condition"), run(params), strict=True)))
    process = diffusion.Process(
        parameterization=diffusion.Velocity(towards_data=True), clock=diffusion.LinearClock(-1, 1)
    )
    guidance = diffusion.Guidance(2.0, interval=(0.0, 0.7))
    sampler = diffusion.Sampler("euler", 8, diffusion.UniformGrid(last_step=0.04), guidance)
    names = tuple("0123456789")
    model = diffuse.Model(Description(network, process, (8, 8, 4), names, sampler=sampler), params)
    (batch,) = model.batches(4, values["sample_label"], noise=values["sample_noise"])
    values.check(sample_t=times_fed(model), sample_guided=batch.x)


def check_rae(values, monkeypatch):
    statistics = {"mean": values["latent_mean"], "var": values["latent_variance"]}
    channels_first = {key: x.transpose(2, 0, 1).copy() for key, x in statistics.items()}
    safetensors.numpy.save_file(channels_first, "stat.safetensors")
    flags = "--format=rae_decoder", "--statistics=stat.safetensors", "--num_heads=4"
    assert main(["import", str(values.folder / "decoder.safetensors"), "decoder", *flags]) == 0
    model = imported(values, "--num_heads=2,4", "--codec=decoder")
    shipped = diffuse.load_config("imagenet/rae")
    for option in ("rms_norm", "swiglu", "rope", "condition_silu", "fourier_time"):
        assert getattr(model.description.network, option) == shipped.model.network[option]

    normals = special.ndtri(values["loss_uniform"])
    with monkeypatch.context() as patch:
        patch.setattr(jax.random, "normal", lambda key, shape: normals)
        t = diffusion.LogitNormalTimes(shift=shipped.aux.time_shift)(diffusion.Process(), KEY, 4)
    losses = forward_and_loss(values, model, diffusion.Denoising(), t)
    values.check(loss_t=t, loss_mse=losses.loss)
    values.check(sample_t=times_fed(model), sample=sampled(values, "--steps=8"))

    folder = diffuse.utils.files.absolute("model/codec")
    decoder, params = rae.DecoderDescription.read(folder), rae.read_weights(folder)["params"]
    drawn = (rae.decode_tokens(decoder.network, params, values["decoder_tokens"]) + 1) / 2
    values.check(decoder_out=(drawn - IMAGENET_MEAN) / IMAGENET_STD)
    values.check(decoded=(model.description.codec.decode(values["latent"]) + 1) / 2)
    with pytest.raises(diffuse.UserError, match="its own --encoder"):
        open_codec("decoder").encode(np.zeros((1, 16, 16, 3), np.uint8))


def check_meanflow(values, monkeypatch):
    model = imported(values, "--num_heads=4")
    process, stored = model.description.process, values.arrays
    objective = diffusion.MeanFlow(
        label_dropout=0.3, instant_share=0.25, omega=2.0, kappa=0.3, guidance_interval=(0.0, 0.7)
    )
    seen = {}

    class Watched(diffusion.MeanFlow):
        def regression(self, network, process, batch, t, end, noise):
            found = super().regression(network, process, batch, t, end, noise)
            seen.update(loss_t=t, loss_r=end, loss_label=batch.labels, u=found.output.prediction)
            seen.update(guided_velocity=found.velocity, du_dt=found.rate, target=found.target)
            return found

    def loss(params):
        network, batch = model.description.bind(params), diffusion.Batch(*given, 10)
        losses = Watched(**vars(objective))(network, process, batch, KEY)
        error = losses.logs["mse"] * stored["clean"][0].size
        inputs = values["forward_x", "forward_t", "forward_label", "forward_span"]
        found = {"loss_error": error, "loss_divisor": error / losses.loss}
        return losses.loss.mean(), seen | found | {"forward_out": network(*inputs).prediction}

    given = values["clean", "label"]
    normals = {(16,): values["time_normals"].ravel(), (8, 8, 8, 4): values["noise"]}
    with monkeypatch.context() as patch:
        patch.setattr(jax.random, "normal", lambda key, shape: jnp.asarray(normals[shape]))
        # As many lose their label, but theirs are the first ones.
        patch.setattr(jax.random, "bernoulli", lambda _, p, __: np.sort(values["drop_uniform"]) < p)
        (mean, found), slopes = jax.jit(jax.value_and_grad(loss, has_aux=True))(model.params)
    values.check(loss=mean, **found, sample=sampled(values))

    # The importer refuses a tensor that it has no place for, so this covers the whole file.
    expected = import_checkpoint(values.folder / "gradient.npz", num_heads=4).params
    for name, wanted in traverse_util.flatten_dict(expected).items():
        assert_close(traverse_util.flatten_dict(slopes)[name], wanted, str(name))


def check_jit(values, monkeypatch):
    model = imported(values, "--num_heads=4")
    objective = diffusion.Denoising(weight=diffusion.VelocityWeight())
    losses = forward_and_loss(values, model, objective, 1 - values["loss_t"])
    values.check(loss_each=losses.loss, loss=losses.loss.mean())
    values.check(sample_guided=sampled(values, "--steps=8"))


def isa_weights(values):
    stored = traverse_util.unflatten_dict(dict(np.load(values.folder / "weights.npz")), sep="/")
    norm, up, down = (
        stored["MLP_0"][name] for name in ("LayerNorm_0", "dense_mlp_0", "dense_mlp_1")
    )
    placed = {
        "position": stored["dense_gp_0"]["kernel"],
        "position_bias": stored["dense_gp_0"]["bias"],
        # Our first layer takes in the norm's gain and bias.
        "up": norm["scale"][:, None] * up["kernel"],
        "up_bias": norm["bias"] @ up["kernel"] + up["bias"],
        "down": down["kernel"],
        "down_bias": down["bias"],
    }
    layers = {"norm": "LayerNorm_0", "up": "dense_mlp_0", "down": "dense_mlp_1"}
    return {
        "slots": values["start_slots"],
        "input_norm": stored["LayerNorm_0"],
        "slot_norm": stored["LayerNorm_1"],
        **{name: stored[f"general_dense_{name[0]}_0"] for name in ("query", "key", "value")},
        "placed": placed,
        "gru": stored["GRU_0"]["GRUCell_0"],
        "mlp": {ours: stored["MLP_1"][theirs] for ours, theirs in layers.items()},
    }


def check_isa(values, monkeypatch):
    grid, turn, shares = coordinates(6, 6), values["start_rotation"], []
    start = *values["start_position", "start_scale"], np.arctan2(turn[..., 1, 0], turn[..., 0, 0])

    def softmax(x, axis):
        shares.append(jax.nn.softmax(x, axis))
        return shares[-1]

    @jax.jit
    def run(params):
        found = {"grid": grid.reshape(6, 6, 2)}
        for count, form in enumerate(("translation", "scale", "rotation"), 1):
            module = nn.SlotAttention(4, 16, hidden=24, iterations=3, invariance=form)
            inputs = values["features"].reshape(3, 36, 12), grid, Frames(*start[:count])
            slots, frames = module.apply({"params": params}, *inputs)
            found |= {f"{form}_slots": slots, f"{form}_position": frames.position}
            found |= {f"{form}_attention": shares[-1].reshape(3, 4, 6, 6)}
            found |= {f"{form}_scale": frames.scale} if count > 1 else {}
        cos, sin = jnp.cos(frames.angle), jnp.sin(frames.angle)
        return found | {
            "rotation_rotation": jnp.stack([cos, -sin, sin, cos], -1).reshape(turn.shape)
        }

    monkeypatch.setattr(flax.linen, "softmax", softmax)
    # One stored matrix is not a rotation. Its covariance is all but diagonal, and the authors'
    # float32 formula loses digits in the second axis. So that entry is held to the first axis.
    askew = values.arrays["rotation_rotation"][2, 1]
    assert 1e-4 < askew[0, 1] + askew[1, 0] < 2e-4
    askew[0, 1] = -askew[1, 0]
    values.check(**run(isa_weights(values)))


FOLDERS = sorted(path.parent.name for path in ROOT.glob("tests/reference/*/values.npz"))


def test_the_seven_folders_are_there():
    assert FOLDERS == ["ddt", "isa", "jit", "lightningdit", "meanflow", "rae", "repa"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_array_is_reproduced(references, tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    values = Values(references / folder)
    globals()[f"check_{folder}"](values, monkeypatch)
    assert not values.unchecked
