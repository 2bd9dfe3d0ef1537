import json
import pathlib

import numpy as np
import pytest
import tiny_siglip
from PIL import Image

from diffuse.cli import sample_files
from diffuse.cli.main import main
from diffuse.pretrained import hub
from diffuse.pretrained.features.siglip import Siglip
from diffuse.utils import files

FAKE, REAL = np.random.default_rng(0).integers(256, size=(2, 16, 8, 8, 3), dtype=np.uint8)
PROMPTS = ["a red circle", "a blue square", "top left", "the photo"]


@pytest.fixture(autouse=True)
def sides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(hub, "fetch")  # Inception is not to be had.
    tiny_siglip.write(tmp_path / "tiny")
    np.savez("real.npz", images=REAL, texts=PROMPTS[::-1] * 4)
    np.savez("bare.npz", FAKE)
    pathlib.Path("prompts.txt").write_bytes("\r\n".join(PROMPTS).encode("utf-8-sig"))


def scored(capsys, arguments, *more):
    assert main(["score", "--metrics=siglip", "--siglip=tiny", *arguments.split(), *more]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if "--json" in more else out


def expected(images, captions):
    matrix = tiny_siglip.similarities(Siglip("tiny", "--siglip"), images, captions)
    return pytest.approx(np.diag(matrix).mean(), abs=1e-6)


@pytest.mark.parametrize("fake", ["samples.npz", "samples", "bare.npz --prompts=prompts.txt"])
def test_samples_are_scored_against_their_own_prompts(capsys, fake):
    for name in "samples.npz", "samples":
        batches = [(FAKE, np.zeros(16, int))]
        sample_files.write(
            files.absolute(name), batches, 16, sample_files.Contents(prompts=PROMPTS)
        )
    found = scored(capsys, f"real.npz {fake}", "--json")
    assert found["siglip"] == expected(FAKE, PROMPTS * 4)
    assert found["siglip_real"] == expected(REAL, PROMPTS[::-1] * 4)
    assert (found["features"], found["preprocessing"]) == ("siglip_tiny", "bicubic-14")
    assert len(found["weights_sha256"]) == 64 and not found["warnings"]


def test_lines_go_to_files_with_2_before_10(capsys, tmp_path):
    (tmp_path / "numbered").mkdir()
    for number, image in enumerate(FAKE):
        Image.fromarray(image).save(f"numbered/{number}.png")
    found = scored(capsys, "real.npz numbered --prompts=prompts.txt", "--json")
    assert found["siglip"] == expected(FAKE, PROMPTS * 4)


def test_it_joins_other_metrics_and_changes_none(capsys):
    sides = "real.npz bare.npz --features=pixels@2 --real_count=8 --metrics=fd,spectrum_error"
    assert main(["score", *sides.split(), "--json"]) == 0
    others = json.loads(capsys.readouterr().out)
    found = scored(capsys, f"{sides},siglip --prompts=prompts.txt", "--json")
    assert found | others == found and found["siglip"] == expected(FAKE, PROMPTS * 4)
    assert found["real_pairs"] == 8 and found["siglip_features"].startswith("siglip_tiny (bicubic")
    line = f"siglip_real: {found['siglip_real']:.6g} ± {found['siglip_real_spread']:.2g}\n"
    assert line in scored(capsys, f"{sides},siglip --prompts=prompts.txt")


@pytest.mark.parametrize("real", ["bare.npz", "saved.npz"])
def test_a_real_side_without_captions_gives_no_real_score(capsys, real):
    assert main(["score", "real.npz", "--save=saved.npz", "--features=pixels"]) == 0
    found = scored(capsys, f"{real} real.npz", "--json")
    assert "siglip_real" not in found and "no siglip_real" in found["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("real.npz bare.npz", "bare.npz has no captions"),
        ("real.npz real.npz --metrics=fd", "Add siglip to --metrics"),
        ("real.npz real.npz --features=tiny", "Choose its model with --siglip"),
        ("real.npz real.npz --siglip=absent", "--siglip=absent: There is no folder"),
        ("real.npz real.npz --floats", "is float data"),
        ("real.npz real.npz --real_count=0", "must be positive"),
        ("real.npz features.npy", "holds no images"),
        ("real.npz gaps --prompts=prompts.txt --on_error=skip", "wrong images"),
        ("real.npz bare.npz --prompts=three.txt", "3 prompts, for 16 samples"),
    ],
)
def test_bad_input_exits_with_2(capsys, tmp_path, arguments, message):
    np.save("features.npy", np.eye(3))
    (tmp_path / "three.txt").write_text("a\nb\nc")
    (tmp_path / "gaps").mkdir()
    (tmp_path / "gaps/0.png").write_bytes(b"cut short")
    for number in 1, 2, 3:
        Image.fromarray(FAKE[number]).save(f"gaps/{number}.png")
    assert main(["score", "--metrics=siglip", "--siglip=tiny", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out
