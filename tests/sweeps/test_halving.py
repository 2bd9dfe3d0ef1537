import pytest
from toy_sweep import STEPS, ToySweep

from diffuse.errors import UserError
from diffuse.reports import ranking
from diffuse.reports.ranking import Criterion
from diffuse.sweeps import scheduling


def halve(folder, points, by="loss", first_step=2, factor=3):
    sweep = ToySweep(folder, points)
    scheduling.successive_halving(
        sweep.plans, sweep.scheduler.advance, Criterion.parse(by), first_step, factor
    )
    return sweep


def saved(sweep):
    return [plan.saved_step for plan in sweep.plans]


def test_each_round_resumes_only_the_best_and_a_second_run_does_nothing(tmp_path):
    # The first point is third at step 2, and best from step 6 on.
    points = [{"floor": 0, "early": 5}, *({"floor": floor} for floor in range(1, 9))]
    sweep = halve(tmp_path, points)
    assert saved(sweep) == [STEPS, 6, 6, 2, 2, 2, 2, 2, 2]
    assert sweep.statuses == ["done"] + ["dropped"] * 8
    assert [trial.fields for trial in ranking.ranked(sweep.group)] == points

    again = halve(tmp_path, points)
    assert (again.launch_counts, again.statuses) == ([3, 2, 2, *[1] * 6], sweep.statuses)


def test_higher_may_be_better_and_a_failure_takes_no_place(tmp_path):
    sweep = halve(tmp_path, [{"floor": 1}, {"floor": 2}, {"floor": 9, "exit": 1}], "loss:max")
    assert sweep.statuses == ["dropped", "done", "failed"]


def test_seeds_go_on_together_by_their_mean(tmp_path):
    # The best single point has floor 1, and the best mean has floor 2.
    pairs = [(1, 0), (1, 9), (2, 0), (2, 1)]
    sweep = halve(tmp_path, [{"floor": floor, "seed": seed} for floor, seed in pairs])
    assert saved(sweep) == [2, 2, STEPS, STEPS]


def test_points_compete_only_with_those_scored_alike(tmp_path):
    pairs = [(1, 100), (2, 100), (3, 1000), (4, 1000)]
    points = [{"floor": floor, "settings": {"num_samples": count}} for floor, count in pairs]
    assert halve(tmp_path, points, factor=2).statuses == ["done", "dropped", "done", "dropped"]


def test_a_point_already_trained_further_is_left_as_it_is(tmp_path):
    ToySweep(tmp_path, [{"floor": 5}]).run()
    sweep = halve(tmp_path, [{"floor": 5}, {"floor": 1}, {"floor": 2}], first_step=6)
    assert (sweep.statuses, sweep.launch_counts) == (["done", "done", "dropped"], [1, 2, 1])


def test_a_scalar_that_nothing_logs_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"No point logged 'los' at step 2\. Did you mean 'loss'"):
        halve(tmp_path, [{"floor": 1}, {"floor": 2}], "los")
