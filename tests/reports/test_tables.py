import pytest
from made_runs import add_rows, make_sweep, texts
from toy_sweep import results

from diffuse.reports import charts, ranking, table_files, tables


def test_a_score_ranks_before_the_loss_and_only_differing_fields_show(tmp_path):
    sweep = make_sweep(
        tmp_path,
        [
            ({"a": 1, "same": 0}, "failed", {"saved": 10, "score": 1.0}),
            ({"a": 2, "same": 0}, "dropped", {"saved": 10, "score": 2.0}),
            ({"a": 3, "same": 0}, "done", {"loss": 0.1, "score": 9.0}),
            ({"a": 4, "same": 0}, "done", {"loss": 0.2, "score": 8.0}),
        ],
    )
    assert texts(tables.of_trials(sweep, ranking.ranked(sweep))) == [
        ["a", "status", "step", "fid", "loss"],
        ["4", "done", "30", "8", "0.2"],
        ["3", "done", "30", "9", "0.1"],
        ["2", "dropped", "10", "2", "1"],
        ["1", "failed", "10", "1", "1"],
    ]
    for sweep.rank_by in ("loss", "fid:max"):
        assert ranking.ranked(sweep)[0].fields["a"] == 3


def test_an_old_score_says_so_and_one_with_other_settings_does_not_count(tmp_path):
    sweep = make_sweep(tmp_path, [({"a": 1}, "done", {})])
    trial, row = sweep.trials[0], {"step": 20, "collection": "fid"}
    add_rows(trial.folder, [row | {"fid": float(g), "settings": {"guidance": g}} for g in (2, 3)])
    trial.settings = {"fid": {"guidance": 2}}
    assert texts(tables.of_trials(sweep, [trial.refresh()]))[1][3] == "2 at step 20"


def test_a_loss_that_is_not_finite_hides_the_last_good_one(tmp_path):
    (trial,) = make_sweep(tmp_path, [({}, "failed", {})]).trials
    add_rows(trial.folder, [{"step": 40, "collection": "train", "loss": None}])
    assert trial.refresh().scalars == {"step": 40}


def test_seeds_are_summarised_without_the_unfinished_ones(tmp_path):
    losses = {(1, 0): 1.0, (1, 1): 2.0, (1, 2): 6.0, (2, 0): 2.5}
    points = [({"a": a, "seed": s}, "done", {"loss": loss}) for (a, s), loss in losses.items()]
    points.append(({"a": 2, "seed": 1}, "interrupted", {"saved": 10, "loss": 99.0}))
    sweep = make_sweep(tmp_path, points)
    expected = [["a", "seeds", "loss"], ["2", "1", "2.5"], ["1", "3", "3 ± 2.6"]]
    assert texts(tables.of_seeds(sweep)) == expected

    table_files.write_csv(sweep)
    row = results(tmp_path, "summary.csv")[1]
    assert (float(row["loss_mean"]), float(row["loss_std"])) == pytest.approx((3, 7**0.5))
    (chart,) = charts.over_fields(sweep)
    (trace,) = chart.figure["data"]
    assert (trace["x"], trace["y"]) == ([1, 2], (3, 2.5))
    assert trace["error_y"]["array"] == (pytest.approx(7**0.5), None)


def test_a_mean_counts_its_seeds_with_or_without_a_score(tmp_path):
    states = {1: ("done", {"score": 5.0}), 2: ("done", {}), 3: ("failed", {}), 4: ("pending", None)}
    points = [({"a": a, "seed": seed}, *state) for a, state in states.items() for seed in (0, 1)]
    sweep = make_sweep(tmp_path, points)
    assert texts(tables.of_seeds(sweep)) == [
        ["a", "seeds", "fid", "loss"],
        ["1", "2", "5 ± 0", "1 ± 0"],
        ["2", "2", "", "1 ± 0"],
    ]
    table_files.write_csv(sweep)
    assert [row["seeds"] for row in results(tmp_path, "summary.csv")] == ["2", "2", "0", "0"]
    del sweep.trials[:4]
    assert tables.of_seeds(sweep) is None


def test_values_stay_text_in_a_spreadsheet(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@A1", "\t=1", '=HYPERLINK("x")']
    plain = ['a,"b"\nc', "猫", -1.5]
    values = [*formulas, *plain]
    table_files.write_csv(make_sweep(tmp_path, [({"=a": v}, "pending", None) for v in values]))
    cells = [row["'=a"] for row in results(tmp_path)]
    assert cells == [f"'{text}" for text in formulas] + [str(value) for value in plain]
    assert not (tmp_path / "summary.csv").exists()


def test_a_long_curve_is_thinned_and_keeps_its_spike(tmp_path):
    (trial,) = make_sweep(tmp_path, [({}, "done", {})]).trials
    rows = ({"step": s, "collection": "train", "loss": 1.0} for s in range(31, 20_001))
    add_rows(trial.folder, (row | {"loss": 50.0} if row["step"] == 7777 else row for row in rows))
    (trace,) = charts.over_steps([trial], [""], leaders=1)["loss"].figure["data"]
    assert len(trace["x"]) < 500
    assert (trace["x"][0], trace["x"][-1]) == (10, 20_000)
    assert trace["y"][trace["x"].index(7777)] == 50
