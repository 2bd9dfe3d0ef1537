"""What `import diffuse` offers."""

import tomllib

import gaussian
import numpy as np
import pytest
import tiny

import diffuse


def test_every_name_that_it_shows_is_there():
    assert {"score", "import_model", "operators", "__version__"} < set(dir(diffuse))
    assert all(getattr(diffuse, name) for name in dir(diffuse))
    project = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]
    assert diffuse.__version__ == project["version"]


@pytest.mark.parametrize("method", ["sample", "edit", "invert", "log_likelihood", "denoise"])
def test_an_unknown_argument_is_named(method):
    given = {"sample": (), "denoise": (gaussian.draws(1), 0.5)}.get(method, (gaussian.draws(1),))
    with pytest.raises(diffuse.UserError, match=f"`{method}` has no argument `lables`.*'labels'"):
        getattr(gaussian.float_model(), method)(*given, lables=None)


def test_an_error_about_an_array_names_no_file(tmp_path):
    with pytest.raises(diffuse.UserError, match="`data`") as caught:
        diffuse.train("dit", np.zeros((3, 2, 2, 2, 2, 2), np.uint8), tmp_path / "run")
    assert ".npz" not in str(caught.value)
