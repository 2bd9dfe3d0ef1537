"""Builds an ONNX graph whose one free size is the batch's, and writes it."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import onnx
from etils import epath
from onnx import helper, numpy_helper

Value = str | np.ndarray
"""The name of a node's output, or a constant."""
Typed = Mapping[str, Any]
"""By name, anything with a `shape` and a `dtype`."""

OPSET, _IR_VERSION = 18, 8
BATCH: Any = jax.export.symbolic_shape("batch")[0]
# A protocol buffer holds 2 GiB, with its nodes.
MOST_BYTES_INSIDE = 1_800_000_000
_FEWEST_BYTES_OUTSIDE, _ALIGNMENT = 1024, 4096


def dtype_of(dtype: Any) -> np.dtype:
    """Runtimes have few kernels of 16-bit floats. A random key's two words become one."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return np.dtype(np.uint64)
    if jax.dtypes.issubdtype(dtype, np.complexfloating):
        raise NotImplementedError("on complex numbers")
    return np.dtype(np.float32 if jax.dtypes.issubdtype(dtype, np.floating) else dtype)


def constant(value: Any, dtype: Any = None) -> np.ndarray:
    if jax.dtypes.issubdtype(getattr(value, "dtype", bool), jax.dtypes.prng_key):
        words = np.asarray(jax.random.key_data(value), np.uint64)
        return np.asarray(words[..., 0] << 32 | words[..., 1])
    return np.asarray(value, dtype_of(jax.typeof(value).dtype if dtype is None else dtype))


@dataclasses.dataclass
class Graph:
    """The main graph, or the body of a loop or a branch, which sees all values outside it."""

    batched_input: str
    nodes: list[onnx.NodeProto] = dataclasses.field(default_factory=list)
    constants: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def inner(self) -> Self:
        return dataclasses.replace(self, nodes=[])

    def new_names(self, count: int) -> list[str]:
        return [f"_{next(self.numbers)}" for _ in range(count)]

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        return self.multiple(kind, inputs, 1, **attributes)[0]

    def multiple(
        self, kind: str, inputs: Sequence[Value], outputs: int, **attributes: Any
    ) -> list[str]:
        names = self.new_names(outputs)
        self.nodes.append(helper.make_node(kind, [*map(self._name, inputs)], names, **attributes))
        return names

    def cast(self, x: Value, dtype: Any) -> Value:
        if isinstance(x, np.ndarray):
            return x.astype(dtype, copy=False)
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        sizes = [-1 if jax.export.is_symbolic_dim(size) else size for size in shape]
        if isinstance(x, np.ndarray):
            return x.reshape(sizes)
        is_plain = sizes.count(-1) < 2 and 0 not in sizes
        target = self.sizes(sizes if is_plain else shape)
        return self.op("Reshape", x, target, allowzero=int(not is_plain))

    def sizes(self, sizes: Sequence[Any]) -> Value:
        """Returns whole numbers as a vector. Some may be multiples of the batch size."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return np.array(sizes, np.int64)
        parts = (divmod(n, BATCH) if jax.export.is_symbolic_dim(n) else (0, n) for n in sizes)
        slopes, offsets = zip(*parts, strict=True)
        if any(map(jax.export.is_symbolic_dim, slopes + offsets)):
            raise NotImplementedError(f"with the sizes {tuple(sizes)}")
        batch = self.op("Shape", self.batched_input, end=1)
        return self.op("Add", self.op("Mul", batch, self.sizes(slopes)), self.sizes(offsets))

    def finished(self, inputs: Typed, outputs: Typed, values: Sequence[Value]) -> onnx.GraphProto:
        """Gives the values the names of `outputs`, and leaves out all that they do not need."""
        for name, value in zip(outputs, values, strict=True):
            self.nodes.append(helper.make_node("Identity", [self._name(value)], [name]))
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(_read_by(node))
                kept.append(node)
        (name,) = self.new_names(1)
        return helper.make_graph(kept[::-1], f"graph{name}", _infos(inputs), _infos(outputs))

    def write(self, main: onnx.GraphProto, path: epath.Path) -> None:
        """Weights that one file cannot hold go beside it, with `.data` after its name."""
        read = {name for node in main.node for name in _read_by(node)}
        arrays = {name: array for name, array in self.constants.items() if name in read}
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(
            main, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="diffuse"
        )
        if sum(array.nbytes for array in arrays.values()) > MOST_BYTES_INSIDE:
            large = [name for name in arrays if arrays[name].nbytes >= _FEWEST_BYTES_OUTSIDE]
            outside = {name: arrays.pop(name) for name in large}
            model.graph.initializer.extend(_stored(outside, path.parent / f"{path.name}.data"))
        for name, array in arrays.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        path.write_bytes(model.SerializeToString())

    def _name(self, value: Value) -> str:
        """Guidance and Heun trace a network several times, and each weight is stored once."""
        if isinstance(value, str):
            return value
        digest = hashlib.sha256(f"{value.dtype}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).data)
        self.constants.setdefault(name := f"_c{digest.hexdigest()[:20]}", value)
        return name


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def _infos(values: Typed) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(dtype_of(value.dtype)),
            [str(size) if jax.export.is_symbolic_dim(size) else int(size) for size in value.shape],
        )
        for name, value in values.items()
    ]


def _stored(arrays: Mapping[str, np.ndarray], path: epath.Path) -> list[onnx.TensorProto]:
    """Writes one array at a time. `onnx.save` would hold two more copies of them all."""
    tensors, offset = [], 0
    with path.open("wb") as file:
        for name, array in arrays.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = onnx.TensorProto(name=name, data_type=kind, dims=array.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": path.name, "offset": offset, "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            # Runtimes map aligned tensors into memory.
            offset += file.write(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT))
    return tensors
