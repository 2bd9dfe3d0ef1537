"""The notebooks run from top to bottom in a real kernel, and show what they claim."""

import pathlib
import re

import pytest

NOTEBOOKS = pathlib.Path(__file__).parent.parent / "docs" / "notebooks"


def printed(name, folder):
    nbclient = pytest.importorskip("nbclient", reason="needs nbclient and ipykernel")
    import nbformat

    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(folder))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return "".join(output.get("text", "") for output in outputs)


def numbers(text, start):
    line = re.search(f"^{start}.*: (.*)", text, re.MULTILINE)[1]
    return [float(number) for number in re.findall(r"\d+\.?\d*", line)]


def test_a_model_learns_an_array_and_inverts_images_that_it_has_not_seen(tmp_path):
    text = printed("train_on_your_array", tmp_path)
    assert re.search(r"\rtrain  █+  400/400  loss", text)
    discs, rings = numbers(text, "Brightness")
    assert discs > 200 and rings < 60
    assert numbers(text, "Mean error")[0] < 4


def test_an_objective_a_solver_and_guidance_can_be_written_in_a_notebook(tmp_path):
    text = printed("write_a_method", tmp_path)
    euler, midpoint = numbers(text, "Error at 8")
    assert midpoint < euler
    # With no steering, the ten targets would be missed by 0.2 at best.
    assert numbers(text, "Mean miss")[0] < 0.05


def test_a_prior_restores_what_a_scan_left_out(tmp_path):
    text = printed("solve_an_inverse_problem", tmp_path)
    zero_filled, sample, mean = numbers(text, "PSNR")
    assert mean > sample > zero_filled + 1 and mean > zero_filled + 3
    assert numbers(text, "Correlation")[0] > 0.4
