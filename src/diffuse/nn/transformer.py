"""A DiT's blocks (arXiv 2212.09748, Section 3.2 and Figure 3), and the loop that runs them.

They work on flat tokens, and know nothing of a grid. Each block keeps its weights under a name of
its own, so a checkpoint does not depend on whether the blocks were scanned.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.nn import mesh
from diffuse.nn.attention import Context, ContextAttention, SelfAttention
from diffuse.nn.cpu.kernels import gelu, with_stored_gradient
from diffuse.nn.embeddings import Rope
from diffuse.nn.layers import Linear, Norm, Tokens
from diffuse.utils.trees import Params

_Condition = Float[Array, "batch #tokens condition"]


class BlockInputs(NamedTuple):
    """What a block takes besides its tokens.

    Attributes:
        condition: What modulates them: a vector for each example, or one for each token.
        rope: Their positions, if attention uses RoPE.
        context: Other tokens, which they attend to first.
        dropout_key: Needed if the block has dropout.
    """

    condition: _Condition
    rope: Rope | None = None
    context: Context | None = None
    dropout_key: jax.Array | None = None


def _modulation(
    condition: Float[Array, "*leading condition"], width: int, count: int
) -> list[Float[Array, "*leading {width}"]]:
    """Starts at zero, so that each branch starts as the identity (adaLN-Zero)."""
    values = Linear(count * width, nn.initializers.zeros, name="modulation")(nn.silu(condition))
    return jnp.split(values, count, axis=-1)


class MLP(nn.Module):
    ratio: float
    swiglu: bool = False
    use_bias: bool = True
    exact_gelu: bool = False

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width, linear = x.shape[-1], functools.partial(Linear, use_bias=self.use_bias)
        if self.swiglu:
            # Equation 6 of arXiv 2002.05202. Two thirds of the width keeps the parameter count.
            hidden_width = int(width * self.ratio) * 2 // 3
            gate, value = jnp.split(linear(2 * hidden_width, name="first")(x), 2, axis=-1)
            hidden = nn.silu(gate) * value
        else:
            hidden = linear(int(width * self.ratio), name="first")(x)
            hidden = nn.gelu(hidden, approximate=False) if self.exact_gelu else gelu(hidden)
        return linear(width, name="second")(hidden)


class Block(nn.Module):
    """Self-attention and an MLP, with adaLN-Zero. `DiT` describes the fields."""

    heads: int
    mlp_ratio: float = 4.0
    rms_norm: bool = False
    swiglu: bool = False
    qk_norm: bool = False
    inner_bias: bool = True
    mlp_epsilon: float = 1e-6
    forward_mode: bool = False
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Tokens, inputs: BlockInputs) -> Tokens:
        if inputs.context is not None:
            cross_attention = ContextAttention(self.heads, self.forward_mode, name="context")
            x += cross_attention(Norm()(x), inputs.context)
        modulation = _modulation(inputs.condition, x.shape[-1], 6)

        shift, scale, gate = modulation[:3]
        normed = Norm(self.rms_norm, name="attention_norm")(x)
        attention = SelfAttention(
            self.heads, self.qk_norm, self.inner_bias, self.forward_mode, name="attention"
        )
        x += gate * self._dropped(attention(normed * (1 + scale) + shift, inputs.rope), inputs, 0)

        shift, scale, gate = modulation[3:]
        normed = Norm(self.rms_norm, self.mlp_epsilon, name="mlp_norm")(x)
        mlp = MLP(self.mlp_ratio, self.swiglu, self.inner_bias, name="mlp")
        return x + gate * self._dropped(mlp(normed * (1 + scale) + shift), inputs, 1)

    def _dropped(self, x: Tokens, inputs: BlockInputs, branch: int) -> Tokens:
        return nn.Dropout(self.dropout, deterministic=False)(x, rng=_folded(inputs, branch))


def _folded(inputs: BlockInputs, index: jax.Array | int) -> jax.Array | None:
    return None if inputs.dropout_key is None else jax.random.fold_in(inputs.dropout_key, index)


class FinalLayer(nn.Module):
    features: int
    rms_norm: bool

    @nn.compact
    def __call__(
        self, x: Float[Array, "*leading width"], condition: Float[Array, "*#leading condition"]
    ) -> Float[Array, "*leading {self.features}"]:
        shift, scale = _modulation(condition, x.shape[-1], 2)
        modulated = Norm(self.rms_norm, name="norm")(x) * (1 + scale) + shift
        # Predictions in bfloat16 would have fewer levels than the pixels they stand for.
        return Linear(self.features, nn.initializers.zeros, name="out")(modulated.astype("float32"))


def block_weights(
    owner: nn.Module, block: Block, names: Sequence[str], tokens: Tokens, inputs: BlockInputs
) -> list[Params]:
    """Returns the weights that `owner` holds under these names. In `init` it creates them."""
    if owner.is_initializing():
        keys = jax.random.split(owner.make_rng("params"), len(names))
        stacked = jax.vmap(lambda key: block.init(key, tokens, inputs)["params"])(keys)
        for index, name in enumerate(names):
            owner.put_variable("params", name, jax.tree.map(lambda x, i=index: x[i], stacked))
    return [owner.get_variable("params", name) for name in names]


def run_blocks(
    block: Block,
    weights: Sequence[Params],
    tokens: Tokens,
    inputs: BlockInputs,
    *,
    scan: bool,
    remat: bool,
) -> list[Tokens]:
    """Applies the block with each of the weights, and returns the tokens after each."""
    apply = functools.partial(_apply, block)
    if remat:
        apply = jax.checkpoint(apply, prevent_cse=not scan)  # type: ignore[assignment]

    def through(tokens: Tokens, index: jax.Array | int, params: Params) -> Tokens:
        return apply(params, tokens, inputs._replace(dropout_key=_folded(inputs, index)))

    def step(tokens: Tokens, numbered: tuple[jax.Array, Params]) -> tuple[Tokens, Tokens]:
        # In a loop over sharded weights, the partitioner would otherwise shard the tokens' width.
        tokens = mesh.kept_by_example(through(mesh.kept_by_example(tokens), *numbered))
        return tokens, tokens

    if scan:
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *weights)
        last, after_each = jax.lax.scan(step, tokens, (jnp.arange(len(weights)), stacked))
        # If only the last is used, the compiler does not store the others.
        return [*after_each[:-1], last]
    outputs = []
    for index, params in enumerate(weights):
        tokens = through(tokens, index, params)
        tokens = with_stored_gradient(tokens) if mesh.is_one_cpu() else tokens
        outputs.append(tokens)
    return outputs


@functools.partial(jax.jit, static_argnums=0)
def _apply(block: Block, params: Params, tokens: Tokens, inputs: BlockInputs) -> Tokens:
    """It is jitted so that a stack of any depth traces only one block."""
    return cast(jax.Array, block.apply({"params": params}, tokens, inputs))
