"""Only scores that were measured alike are ranked against each other, or averaged."""

import shutil

import pytest
from etils import epath
from made_runs import add_rows, add_score, make_run, make_sweep, texts
from toy_sweep import results

from diffuse.errors import UserError
from diffuse.reports import charts, ranking, table_files, tables, trials
from diffuse.runs import checkpoints


def found(folder):
    (group,) = trials.find_groups(epath.Path(folder))
    return group


def column(table, header):
    return [row[table.headers.index(header)].text for row in table.rows]


def seeds(folder, scores=(10.0, 12.0, 17.0)):
    """Runs that differ in a seed, each scored unless its score is None."""
    runs = [make_run(folder / f"s{seed}", config={"seed": seed}) for seed in range(len(scores))]
    for run, score in zip(runs, scores, strict=True):
        if score:
            add_score(run, score)
    return runs


@pytest.mark.parametrize(
    ("other", "header", "shown"),
    [
        ({"num_samples": 100}, "scored.num_samples", ["1000", "1000", "100"]),
        ({"data": "b" * 64}, "scored.data", ["aaaaaaaa", "aaaaaaaa", "bbbbbbbb"]),
        ({"held_out": True}, "scored.held_out", ["", "", "True"]),
        ({"step": 20}, "fid", ["8", "9", "1 at step 20"]),
    ],
)
def test_a_lower_score_by_another_yardstick_does_not_win(tmp_path, other, header, shown):
    for name, score, settings in (("a", 1.0, other), ("b", 9.0, {}), ("c", 8.0, {})):
        add_score(make_run(tmp_path / name, config={"name": name}), score, **settings)
    group = found(tmp_path)
    table = tables.of_trials(group, ranking.ranked(group))
    assert column(table, "name") == ["c", "b", "a"]
    assert (column(table, "rank"), column(table, header)) == (["A1", "A2", "B1"], shown)
    marks = {t["marker"]["symbol"]: t["y"] for t in charts.over_fields(group)[0].figure["data"]}
    assert marks == {"circle": (8, 9), "circle-open": (1,)}


def test_other_real_images_under_the_same_path_are_another_yardstick(tmp_path):
    for name in "ab":
        row = {"step": 30, "collection": "fid", "fid": 1.0, "settings": {"real": "photos"}}
        add_rows(make_run(tmp_path / name), [row | {"fingerprints": {"real": name * 32}}])
    table = tables.of_repeats(found(tmp_path))
    assert column(table, "rank") == ["A1", "B1"]
    assert column(table, "scored.content.real") == ["a" * 8, "b" * 8]


def test_samplers_are_ranked_against_each_other_and_shown_once(tmp_path):
    sweep = make_sweep(tmp_path, [({"guidance": scale}, "done", {}) for scale in (1, 2)])
    for trial, score in zip(sweep.trials, (9.0, 8.0), strict=True):
        add_score(trial.folder, score, sampler={"scale": float(trial.fields["guidance"])})
    assert texts(tables.of_repeats(found(tmp_path))) == [
        ["guidance", "seeds", "fid", "loss"],
        ["2", "1", "8", "1"],
        ["1", "1", "9", "1"],
    ]


def test_lengths_of_training_compete_only_in_a_sweep_over_them(tmp_path):
    lengths = {10: 1.0, 30: 2.0}
    points = [
        ({"num_train_steps": n}, "done", {"saved": n, "score": s}) for n, s in lengths.items()
    ]
    sweep = make_sweep(tmp_path / "sweep", points)
    assert [len(cohort) for cohort in ranking.cohorts(sweep, ranking.singles(sweep))] == [2]
    for fields, _, options in points:
        make_run(tmp_path / "runs" / str(options["saved"]), config=fields, **options)
    assert column(tables.of_repeats(found(tmp_path / "runs")), "rank") == ["A1", "B1"]


@pytest.mark.parametrize(
    ("other", "ranks"),
    [
        ({"ran": {"data": {"fingerprint": "other"}}}, ["A1", "B1"]),
        ({"config": {"model": {"process": {"parameterization": "noise"}}}}, ["A1", "B1"]),
        ({"config": {"model": {"objective": {"label_dropout": 0.2}}}}, None),
    ],
)
def test_losses_of_other_data_or_targets_do_not_compete(tmp_path, other, ranks):
    make_run(tmp_path / "a", loss=2.0)
    make_run(tmp_path / "b", **other)
    table = tables.of_repeats(found(tmp_path))
    assert (column(table, "rank") if "rank" in table.headers else None) == ranks


@pytest.mark.parametrize("again", [{"num_samples": 100}, {"num_samples": 5000}, {"seed": 1}])
def test_scoring_one_seed_again_changes_no_mean(tmp_path, again):
    add_score(seeds(tmp_path)[2], 99.0, **again)
    assert texts(tables.of_seeds(found(tmp_path))) == [
        ["seeds", "fid", "loss"],
        ["3", "13 ± 3.6", "1 ± 0"],
    ]


@pytest.mark.parametrize("other", [{"num_samples": 100}, {"step": 20}, {"seed": 1}, "data", None])
def test_a_seed_that_was_measured_otherwise_is_left_out_and_named(tmp_path, other):
    last = seeds(tmp_path, (10.0, 12.0, None))[2]
    if other == "data":
        shutil.rmtree(last)
        add_score(make_run(last, config={"seed": 2}, ran={"data": {"fingerprint": "new"}}), 99.0)
    elif other:
        add_score(last, 99.0, **other)
    group = found(tmp_path)
    assert texts(tables.of_seeds(group)) == [
        ["seeds", "left out", "fid", "loss"],
        ["2", "seed=2", "11 ± 1.4", "1 ± 0"],
    ]
    table_files.write_csv(group)
    (row,) = results(tmp_path, "summary.csv")
    assert (row["seeds"], row["fid_mean"], row["fid_n"]) == ("2", "11.0", "2")


def test_a_mean_of_fewer_values_than_seeds_says_so(tmp_path):
    for run, kid in zip(seeds(tmp_path), (1.0, 3.0), strict=False):
        add_rows(run, [{"step": 30, "collection": "kid", "kid": kid}])
    assert column(tables.of_seeds(found(tmp_path)), "kid") == ["2 ± 1.4 (n = 2)"]


def test_an_evaluator_s_seed_makes_no_repeat(tmp_path):
    points = [({"evals.fid.seed": seed}, "done", {"score": 1.0}) for seed in range(2)]
    assert tables.of_seeds(make_sweep(tmp_path, points)) is None


def test_the_spreadsheet_says_how_scores_differ(tmp_path):
    add_score(seeds(tmp_path, (10.0, None))[1], 1.0, step=20, num_samples=100)
    table_files.write_csv(found(tmp_path))
    cells = [(row["scored.step"], row["scored.num_samples"]) for row in results(tmp_path)]
    assert cells == [("30", "1000"), ("20", "100")]


def test_a_finished_run_stays_in_the_mean_without_its_checkpoints(tmp_path):
    shutil.rmtree(seeds(tmp_path)[2] / "checkpoints")
    group = found(tmp_path)
    assert [trial.status for trial in group.trials] == ["done"] * 3
    assert column(tables.of_seeds(group), "fid") == ["13 ± 3.6"]


def test_what_real_images_score_never_ranks(tmp_path):
    run = make_run(tmp_path)
    for step, floor, score in ((20, 1.0, 9.0), (30, 2.0, 8.0)):
        add_rows(run, [{"step": step, "collection": "fid", "fd_x_real": floor, "fd_x": score}])
    assert ranking.main_scalars(found(run)) == ["fd_x", "loss"]
    assert checkpoints.best_step(run, [20, 30], "fid", "min") == 30
    with pytest.raises(UserError, match=r"--rank_by=fid\."):
        ranking.Criterion.parse("fid_real")


def test_a_quick_rescoring_does_not_cost_the_best_checkpoint(tmp_path):
    run = make_run(tmp_path)
    for step, score, count in ((10, 5.0, 1000), (20, 7.0, 1000), (20, 3.0, 100)):
        add_score(run, score, step=step, num_samples=count)
    assert checkpoints.best_steps(run, [10, 20, 30], "fid", "min") == [20, 10]
