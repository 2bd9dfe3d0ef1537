"""Where Python may write no bytecode, a command still leaves its libraries compiled."""

import importlib
import sys
import sysconfig

from diffuse.cli import bytecode


def test_only_the_libraries_that_were_loaded_are_compiled(tmp_path, monkeypatch):
    for name in ("packages/loaded_library", "packages/other_library", "packages-mine/own_config"):
        (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
        path.write_text("value = 1")
        monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "packages"))
    library, _ = map(importlib.import_module, ("loaded_library", "own_config"))
    assert not list(tmp_path.rglob("*.pyc"))
    bytecode.keep_for_libraries()
    assert list(map(str, tmp_path.rglob("*.pyc"))) == [library.__cached__]
