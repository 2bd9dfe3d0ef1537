"""`export` and `import_model`, as Python calls them."""

import numpy as np
import pytest
import safetensors.numpy
from official_checkpoints import official_tensors

import diffuse
from diffuse.convert.exporting import export
from diffuse.convert.importing import import_model


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    root = tmp_path_factory.mktemp("imported")
    safetensors.numpy.save_file(official_tensors(), root / "a.safetensors")
    import_model(root / "a.safetensors", root / "model", format="dit", num_heads=2, codec=None)
    return root / "model"


def test_a_loaded_model_exports_as_its_folder_does(imported, tmp_path):
    model = diffuse.load(imported)
    export(model, tmp_path / "a/out")
    export(imported, tmp_path / "b/out")
    for name in ("model.json", "model.safetensors", "README.md"):
        assert (tmp_path / "a/out" / name).read_bytes() == (tmp_path / "b/out" / name).read_bytes()
    found = diffuse.load(tmp_path / "a/out")
    assert found.description.network.heads == 2
    table = official_tensors()["y_embedder.embedding_table.weight"]
    np.testing.assert_array_equal(found.params["label"]["embedding"], table.astype(np.float32))


def test_a_wrong_argument_is_named(imported, tmp_path):
    model, out = diffuse.load(imported), tmp_path / "out"
    for call, message in [
        (lambda: import_model("a.pt", out, num_head=2), "'num_head'. Did you mean 'num_heads'"),
        (lambda: import_model("a/b", out, scaling_factor=-1), "above 0, not -1"),
        (lambda: import_model("a/b", out, num_heads=2), "leave out --num_heads"),
        (lambda: export(model, out, format="diffuser"), "no format 'diffuser'"),
        (lambda: export(model, out, emma="none"), "'emma'. Did you mean 'ema'"),
        (lambda: export(model, out, step=3), "Give `step` to `diffuse.load`"),
    ]:
        with pytest.raises(diffuse.UserError, match=message):
            call()
    assert not out.exists()
