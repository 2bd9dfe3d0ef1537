"""`diffuse export --format=onnx`: the traced sampler, as one ONNX graph.

JAX's primitives are translated here, since no library can do it beside ours. jax2onnx needs an
older Orbax than diffuse from 0.13.1 on, and an older JAX before that. It also replaces JAX's
functions while it traces, with a `fori_loop` that cannot be batched. tf2onnx cannot read the
StableHLO that jax2tf writes.
"""
