"""A flag that gives plain text or a number where the trainer needs an object."""

import pytest
import tiny


@pytest.mark.parametrize(
    "setting",
    [
        "optimizer=adam",
        "sharding=fsdp",
        "init_transform=runs/dit",
        "writer=1",
        "model=x",
        "rng_streams=0",
        "exporter=onnx",
    ],
)
def test_it_is_refused_by_name_before_anything_is_written(setting, tmp_path, capsys):
    assert tiny.launch(tmp_path / "run", f"--cfg.{setting}") != 0
    assert f"cfg.{setting.split('=')[0]} must be " in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
