import argparse
import pathlib
import pickle
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
import safetensors.numpy

from diffuse.errors import UserError
from diffuse.pretrained import frozen_weights, torch_file
from diffuse.utils import files

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def test_the_reference_checkpoint_is_the_same_in_both_formats(references):
    pickled = torch_file.read(references / "dit_tiny.pt")
    expected = safetensors.numpy.load_file(references / "dit_tiny.safetensors")
    np.testing.assert_equal(pickled, expected)
    np.testing.assert_equal(torch_file.read(references / "dit_tiny.safetensors"), expected)


@both_formats
def test_dtypes_and_views_keep_their_values(torch, tmp_path, zipped):
    base = torch.randn(4, 5, 6)
    tensors = {
        "whole": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3],
        "expanded": base[0, 0].expand(3, 6),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "half": base.half(),
        "bfloat": base.bfloat16()[2].T,
        "mask": base > 0,
        "parameter": torch.nn.Parameter(base[3]),
    }
    torch.save({"inner": tensors}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    found = torch_file.read(tmp_path / "a.pt")["inner"]
    for name, tensor in tensors.items():
        assert str(found[name].dtype) == str(tensor.dtype).removeprefix("torch.")
        expected = tensor.detach().double().numpy()
        np.testing.assert_array_equal(found[name].astype(np.float64), expected, strict=True)


@both_formats
def test_a_training_checkpoint_becomes_plain_data(torch, tmp_path, zipped):
    layer = torch.nn.Linear(2, 3)
    saved = {
        "model": layer.state_dict(),
        "opt": torch.optim.AdamW(layer.parameters(), lr=0.5).state_dict(),
        "args": argparse.Namespace(model="DiT-S/2", out=pathlib.PurePosixPath("a/b"), size=256),
        "whole_module": layer,
        "numpy": np.arange(3),
    }
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    found = torch_file.read(tmp_path / "a.pt")
    assert list(found["model"]) == ["weight", "bias"]
    np.testing.assert_array_equal(found["model"]["weight"], layer.weight.detach())
    assert (found["args"]["model"], found["args"]["size"]) == ("DiT-S/2", 256)
    assert found["opt"]["param_groups"][0]["lr"] == 0.5


def test_bfloat16_safetensors(tmp_path):
    values = np.array([[1.5, -2.25, 3e20]], jax.dtypes.bfloat16)
    safetensors.numpy.save_file({"a": values}, tmp_path / "a.safetensors")
    np.testing.assert_array_equal(torch_file.read(tmp_path / "a.safetensors")["a"], values)


@pytest.mark.parametrize("name", ["dit_tiny.pt", "dit_tiny.safetensors"])
def test_a_remote_file_is_read_from_a_copy(references, monkeypatch, name):
    expected = torch_file.read(references / name)
    monkeypatch.setattr(files, "is_remote", lambda path: not isinstance(path, pathlib.PosixPath))
    np.testing.assert_equal(torch_file.read(references / name), expected)


def test_a_function_named_in_the_file_is_not_called(tmp_path):
    marker = tmp_path / "marker"

    class CreatesMarker:
        def __reduce__(self):
            return open, (str(marker), "w")

    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"args": CreatesMarker()}))
    assert torch_file.read(tmp_path / "a.pt") == {"args": [str(marker), "w"]}
    assert not marker.exists()


@both_formats
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.99])
def test_a_truncated_checkpoint_is_refused(torch, tmp_path, zipped, kept):
    path = tmp_path / "a.pt"
    torch.save({"a": torch.ones(300)}, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UserError, match="damaged or incomplete"):
        torch_file.read(path)


def test_a_tensor_larger_than_its_storage_is_refused(torch, tmp_path):
    torch.save({"a": torch.ones(300)}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 40 if name.endswith("data/0") else None])
    with pytest.raises(UserError, match="damaged or incomplete"):
        torch_file.read(tmp_path / "b.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "neither a PyTorch"),
        (b"<!DOCTYPE html><title>Not found</title>", "neither a PyTorch"),
        (pickle.dumps({"a": 1}), "neither a PyTorch"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (safetensors.numpy.save({"a": np.ones(9)})[:-4], "damaged or incomplete"),
        (None, "no weight file"),
    ],
)
def test_foreign_files_are_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.pt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        torch_file.read(tmp_path / "a.pt")


def test_weights_are_written_as_the_library_would_and_a_tensor_at_a_time(tmp_path):
    values, path = np.arange(6).reshape(2, 3), files.absolute(tmp_path / "model.safetensors")
    tensors = {f"large.{n}": np.full((512, 512), n, "f4") for n in range(16)}
    tensors |= {"transposed": values.astype("f4").T, "scalar": np.array(2, "f4")}
    tensors |= {"half": values.astype(jax.dtypes.bfloat16), "long": values, "bool": values > 2}
    tracemalloc.start()
    frozen_weights.write(path, tensors)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    packed = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    assert path.read_bytes() == safetensors.numpy.save(packed, {"format": "pt"})
    assert peak < 3 * 2**20
