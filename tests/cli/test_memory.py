"""Work that cannot fit is refused with its size, and work that can fit never is."""

import types
from unittest import mock

import jax
import pytest
import reference_run
import tiny

from diffuse import UserError
from diffuse.cli.main import main
from diffuse.training import cost
from diffuse.utils import memory

GIB = 2**30


@pytest.fixture
def limit(monkeypatch):
    def set_to(size):
        monkeypatch.setattr(memory, "host_limit", lambda: memory.Limit(size, "this machine"))

    return set_to


@pytest.mark.parametrize(
    ("group", "limits", "expected"),
    [
        ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max"}, 3 * GIB),
        ("0::/job", {"job/memory.max": GIB, "job/memory.swap.max": 0}, GIB),
        ("4:memory:/unseen", {"memory/memory.memsw.limit_in_bytes": 5 * GIB}, 5 * GIB),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 4 * GIB}, 6 * GIB),
        ("0::/job", {"other/memory.max": GIB}, 10 * GIB),
    ],
)
def test_the_limit_is_the_tightest_groups_with_its_swap(
    group, limits, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=8 * GIB))
    monkeypatch.setattr("psutil.swap_memory", lambda: types.SimpleNamespace(total=2 * GIB))
    texts = {f"sys/fs/cgroup/{name}": size for name, size in limits.items()}
    for name, text in (texts | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.host_limit(tmp_path).size == expected


def test_an_accelerator_is_held_to_its_own_memory(monkeypatch, limit):
    limit(GIB)
    card = types.SimpleNamespace(
        platform="gpu", device_kind="H100", memory_stats=lambda: {"bytes_limit": 60 * GIB}
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    memory.require(60 * GIB, "It", "")
    with pytest.raises(UserError, match="61 GiB of memory, and each H100 has 60 GiB"):
        memory.require(61 * GIB, "It", "")


def test_a_step_is_refused_only_past_its_need_and_compiled_once(tmp_path, limit, capfd, caplog):
    trainer = tiny.trainer(tmp_path / "fits", {"num_train_steps": 1, "evals": {}})
    with jax.log_compiles():
        needed = memory.needed_by(trainer.trace_step().lower().compile())
        limit(needed - 1)
        with pytest.raises(UserError, match=r"8 examples of 8×8×1 needs at least .* aux.batch"):
            trainer.train()
        assert not (tmp_path / "fits").exists()
        assert "would not fit here" in str(cost.of_a_step(trainer))
        limit(needed)
        trainer.train()
    assert caplog.text.count("Finished XLA compilation of jit(step)") == 1


def test_a_step_that_plainly_fits_is_not_compiled_to_find_out(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda self: pytest.fail("It compiled."))
    cost.check_memory(tiny.trainer(tmp_path))


def test_a_huge_batch_is_refused_and_a_dry_run_only_reports_it(tmp_path, limit, capfd):
    limit(GIB)
    with mock.patch.object(jax.stages.Traced, "lower", side_effect=AssertionError("It compiled.")):
        assert tiny.launch(tmp_path / "run", "--cfg.aux.batch_size=100000000") == 2
    assert "GiB of memory, and this machine has 1 GiB. Lower aux.batch" in capfd.readouterr().err
    assert tiny.launch(tmp_path / "run", "--cfg.aux.batch_size=10000000", "--dry_run") == 0
    assert "would not fit here: this machine has 1 GiB" in capfd.readouterr().out
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("count", [10**6, 10**11])
def test_a_huge_batch_of_samples_is_refused(count, tmp_path, limit, capfd):
    run = reference_run.folder()
    limit(GIB // 2)
    flags = [f"--num={count}", f"--batch_size={count}", f"--out={tmp_path}/out"]
    assert main(["sample", str(run), *flags]) == 2
    assert f"Sampling {count:,} images at once needs at least" in capfd.readouterr().err
    assert not list(tmp_path.iterdir())
