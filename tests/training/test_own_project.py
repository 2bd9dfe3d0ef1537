"""A config and a network in a folder outside the package."""

import importlib
import json
import shutil
import sys
import types

import numpy as np
import pytest
import tiny
from etils import epath
from kauldron import konfig
from reference_run import losses

import diffuse
from diffuse.cli.main import main
from diffuse.config.resolving import resolve
from diffuse.runs import modules, record

SMALL = {"num_train_steps": 4, "log_metrics_every": 1, "aux.image_size": 8, "aux.batch_size": 8}
SMALL |= {"aux.sample_steps": 2, "aux.features": "pixels@2", "aux.eval_samples": 16}
SMALL |= {"model.network.width": 8, "model.network.depth": 1, "evals.samples.every": None}


def train(project, run, *more):
    flags = [f"--cfg.{path}={value}" for path, value in SMALL.items()]
    return main(["train", f"--cfg={project}/config.py", f"--workdir={run}", *flags, *more])


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    """The documented example, with a part of its network in a package that it imports."""
    root = tmp_path_factory.mktemp("own")
    project = shutil.copytree(tiny.ROOT / "docs/examples/own_network", root / "project")
    (project / "parts").mkdir()
    (project / "parts/gains.py").write_text("GAIN = 1.0\n")
    edit(project / "mixer.py", "import jax\n", "import jax\nfrom parts import gains\n")
    edit(project / "mixer.py", "Output(nn.", "Output(gains.GAIN * nn.")
    assert train(project, root / "run", "--stop_at=2") == 0
    shutil.copytree(root / "run", root / "whole")
    assert train(project, root / "whole") == 0
    forget_the_project()
    return root


@pytest.fixture
def root(paused, tmp_path):
    """A copy that is alone in this process, as it would be in a new one."""
    yield shutil.copytree(paused, tmp_path / "copy")
    forget_the_project()


def forget_the_project():
    """As a restart of Python would."""
    for name in ("mixer", "parts", "parts.gains"):
        sys.modules.pop(name, None)
    sys.path[:] = [p for p in sys.path if not p.endswith(("/project", "/modules"))]


def drawn(folder, **options):
    model = diffuse.load(folder, allow_imports=True, **options)
    return np.asarray(next(model.batches(2)).x)


def test_an_edit_is_a_change_that_names_its_file(root, capfd):
    edit(root / "project/mixer.py", "A network of your own", "Mine")
    edit(root / "project/mixer.py", "    width: int", "    # Wide enough.\n    width: int")
    assert train(root / "project", root / "run", "--stop_at=2") == 0

    edit(root / "project/parts/gains.py", "1.0", "0.25")
    forget_the_project()
    for flags in ([], ["--eval_names=fid"]):
        assert train(root / "project", root / "run", *flags) == 2
        message = capfd.readouterr().err
        assert "parts/gains.py: its code differs" in message and "run --allow_imports" in message


def test_weights_keep_the_code_that_they_were_trained_with(root):
    before = drawn(root / "run")
    edit(root / "project/parts/gains.py", "1.0", "0.25")
    forget_the_project()
    assert train(root / "project", root / "run", "--accept_changes") == 0
    assert losses(root / "run")[2] != losses(root / "whole")[2]
    assert (root / "run/modules/parts/gains.py").read_text() == "GAIN = 0.25\n"
    with pytest.raises(diffuse.UserError, match=r"another version of parts/gains\.py.*Restart"):
        drawn(root / "run", step=2)
    assert sys.modules["parts.gains"].GAIN == 0.25
    forget_the_project()
    sys.path.append(str(root / "project"))
    np.testing.assert_array_equal(drawn(root / "run", step=2), before)


def test_a_run_resumes_from_its_own_config_and_modules(root, capfd):
    shutil.rmtree(root / "project")
    forget_the_project()
    command = record.read(root / "run")["command"]
    resume = ["train", f"--resume={root / 'run'}", "--allow_imports"]
    for flags in ([], ["--eval_names=fid"], ["--dry_run"]):
        assert main([*resume[:2], *flags]) == 2 and "mixer" not in sys.modules
        assert "would run mixer:Mixer" in capfd.readouterr().err
    assert main(resume) == 0
    assert losses(root / "run") == losses(root / "whole")
    assert record.commands_to_repeat(record.read(root / "run")) == [command]

    assert main([*resume, "--eval_names=fid", "--cfg.aux.eval_samples=12"]) == 0
    row = json.loads((root / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (row["step"], row["fake_count"]) == (4, 12)
    assert main([*resume, "--cfg=dit"]) == main(["train", f"--resume={root}"]) == 2


def test_an_export_carries_the_modules_and_runs_them_only_when_allowed(root, capfd):
    expected = drawn(root / "run")
    assert main(["export", str(root / "run"), str(root / "out"), "--allow_imports"]) == 0
    assert "modules/: mixer.py, parts/gains.py" in capfd.readouterr().err
    for folder in ("project", "run"):
        shutil.rmtree(root / folder)
    forget_the_project()
    sample = ["sample", str(root / "out"), "--num=2", f"--out={root / 'x.npy'}"]
    assert main(sample) == 2
    assert "--allow_imports" in capfd.readouterr().err and "mixer" not in sys.modules
    assert main([*sample, "--allow_imports"]) == 0
    np.testing.assert_array_equal(np.load(root / "x.npy"), expected)


def test_muon_leaves_the_layers_that_the_network_names_to_adam(root):
    trainer = konfig.resolve(diffuse.load_config(root / "project/config.py", SMALL))
    adam = trainer.state_shapes.opt_state.inner_states["adam"].inner_state[0].mu["net"]
    has_kernel = {name for name, layer in adam.items() if isinstance(layer, dict)}
    has_kernel = {name for name in has_kernel if hasattr(adam[name].get("kernel"), "shape")}
    assert has_kernel == {"time", "stem", "out"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    null_class: bool = False\n", "", "needs the field `null_class: bool = False`"),
        (", *, train: bool = False", "", "labels, *, train=False)`"),
        ("return Output(", "return (", "must return diffusion.Output"),
        ("class Mixer(nn.Module):", "class Mixer(nn.Module)", "mixer.py:12: SyntaxError"),
    ],
)
def test_a_network_that_breaks_the_protocol_is_told_how(root, capfd, old, new, message):
    edit(root / "project/mixer.py", old, new)
    assert train(root / "project", root / "new") == 2
    assert message in capfd.readouterr().err


def test_a_module_that_the_user_imported_before_an_edit_runs_as_it_is_now(root):
    sys.path.append(str(root / "project"))
    mixer = importlib.import_module("mixer")
    edit(root / "project/parts/gains.py", "1.0", "0.25")
    trainer = resolve(diffuse.load_config(root / "project/config.py"))
    assert mixer.gains.GAIN == 0.25 and isinstance(trainer.model.network, mixer.Mixer)


def test_an_edit_to_a_module_that_a_model_runs_needs_a_restart_or_a_reload(root):
    resolve(cfg := diffuse.load_config(root / "project/config.py"))
    edit(root / "project/parts/gains.py", "1.0", "0.25")
    with pytest.raises(diffuse.UserError, match=r"another version of parts/gains\.py.*Restart"):
        resolve(cfg)
    # A run would store what it runs, and not what the file holds.
    assert modules.needed(["mixer:Mixer"])["parts/gains.py"] == b"GAIN = 1.0\n"
    importlib.reload(sys.modules["parts.gains"])
    resolve(cfg)
    assert modules.needed(["mixer:Mixer"])["parts/gains.py"] == b"GAIN = 0.25\n"


def test_a_loaded_runs_code_never_passes_for_the_edited_working_copy(root):
    edit(root / "project/parts/gains.py", "1.0", "0.25")
    sys.path.append(str(root / "project"))
    path = list(sys.path)
    first, second = (diffuse.load(root / "run", allow_imports=True) for _ in range(2))
    assert first.description == second.description and sys.path == path
    assert sys.modules["parts.gains"].GAIN == 1.0
    with pytest.raises(diffuse.UserError, match="Restart"):
        resolve(diffuse.load_config(root / "project/config.py"))


def test_an_import_within_a_function_gets_the_stored_version_too(root):
    sys.path.append(str(root / "project"))
    mixer = b"def gain():\n    from parts import gains\n    return gains.GAIN"
    with modules.imported({"mixer.py": mixer, "parts/gains.py": b"GAIN = 7"}):
        from mixer import gain
    assert gain() == 7


def test_a_folder_of_the_users_own_named_modules_is_left_alone(tmp_path):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/attention.py").write_text("mine")
    modules.write(epath.Path(tmp_path), {})
    with pytest.raises(diffuse.UserError, match="holds other files"):
        modules.write(epath.Path(tmp_path), {"attention.py": b""})
    assert (tmp_path / "modules/attention.py").read_text() == "mine"


def test_a_scripts_function_changes_with_its_globals_and_not_its_comments(tmp_path, monkeypatch):
    def seen(text):
        path = tmp_path / f"{hash(text)}.py"
        path.write_text(text)
        script = types.ModuleType("__main__")
        exec(compile(text, path, "exec"), vars(script))
        monkeypatch.setitem(sys.modules, "__main__", script)
        return modules.needed(["__main__:darken"])

    text = "x = 5\nstrength = 0.1\ndef darken(x):\n    return x * strength\n"
    assert seen(text) == seen(text.replace("5", "6").replace("x * ", "x*") + "    # Darker.\n")
    assert modules.edited(seen(text), seen(text.replace("0.1", "0.9"))) == ["__main__.txt"]

    stored = modules.needed(["__main__:darken"], seen(text))
    seen(text.replace("x = 5", "x = 6"))
    with modules.imported(stored):
        pass
    seen(text.replace("0.1", "0.9"))
    with (
        pytest.raises(diffuse.UserError, match="strength has been redef"),
        modules.imported(stored),
    ):
        pass
