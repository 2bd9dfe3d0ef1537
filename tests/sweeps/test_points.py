import re
import textwrap

import pytest
from kauldron import konfig

import diffuse
from diffuse.config.config_files import Script, shipped_names
from diffuse.errors import UserError
from diffuse.sweeps.points import MOST_POINTS, Point, read_points


@pytest.fixture
def points_of(tmp_path):
    def read(text, argument=""):
        (tmp_path / "grid.py").write_text(textwrap.dedent(text))
        return read_points(Script.find(f"{tmp_path}/grid.py:{argument}", "sweeps"))

    return read


def test_named_sweeps_multiply(points_of):
    points = points_of(
        """
        def sweep_a():
            yield from ({"a": a} for a in (1, 2))
        def sweep_b():
            return [{"b": "x"}, {"b": "y", "c": None}]
        """,
        "a,b",
    )
    assert [point.overrides for point in points] == [
        {"a": 1, "b": "x"},
        {"a": 1, "b": "y", "c": None},
        {"a": 2, "b": "x"},
        {"a": 2, "b": "y", "c": None},
    ]


def test_a_point_written_in_several_ways_counts_once(points_of):
    points = points_of("""
        import numpy as np
        def sweep():
            yield {"a": 2, "b": (1, 2)}
            yield {"b": [1, 2], "cfg.a": 2.0}
            yield {"a": np.int64(2), "b": np.array([1, 2])}
            yield {"a": 2, "b": [np.float32(1), 2]}
            yield {"a": "2", "b": (1, 2)}
        """)
    assert [point.overrides["a"] for point in points] == [2, "2"]


def test_a_generator_may_yield_one_dict_again_and_again(points_of):
    points = points_of("""
        def sweep():
            point = {}
            for point["a"] in (1, 2):
                yield point
        """)
    assert [point.overrides for point in points] == [{"a": 1}, {"a": 2}]


def test_odd_values_give_safe_and_distinct_names():
    values = ["a/b", "a b", "a-b", "A-b", "../..", "", ".", "a\nb", "a\0b", "猫", "犬", "$(id)"]
    values += ["x" * 999, "x" * 1000, list(range(999)), list(range(1000)), None, "None", True, 1]
    names = [Point({"aux.data": value}).name for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(re.fullmatch(r"\w[\w=.+-]{1,99}", name, re.ASCII) for name in names)


def test_names_never_change_since_they_are_how_old_runs_are_found():
    point = Point({"seed": 1, "aux.learning_rate": 1e-3})
    assert point.name == "learning_rate=0.001_seed=1_1b1f950e8afa"


def test_values_may_be_config_objects(points_of):
    points = points_of("""
        from kauldron import konfig
        with konfig.imports(lazy=True):
            import optax
            from diffuse import nn
        def sweep():
            yield {"model.network": nn.UNet(multipliers=(1, 2)), "optimizer": optax.adam(1e-3)}
        """)
    assert str(points[0]) == "model.network=UNet(multipliers=[1, 2]) optimizer=adam(0.001)"
    network = konfig.resolve(diffuse.load_config("dit", points[0].overrides).model.network)
    assert (type(network).__name__, network.multipliers) == ("UNet", (1, 2))


@pytest.mark.parametrize(
    ("text", "argument", "message"),
    [
        ("def sweep(): return []", "", "has no points"),
        ("def sweep(): pass", "", "has no points"),
        ("x = 1", "", r"defines no sweep\(\)\. Define one"),
        ("def sweep_rate(): yield {}", "rat", "Did you mean 'grid.py:rate'"),
        ("def sweep(): yield 3", "", "must yield dicts"),
        ("def sweep(): return {'a': [1, 2]}", "", "must yield dicts"),
        ("def sweep(): yield {'a': object()}", "", "gives a .* cannot hold"),
        ("def sweep(): yield {'workdir': 'x'}", "", "sets workdir"),
        ("def sweep():\n  yield {'a': 1 / 0}", "", "grid.py:2: ZeroDivisionError"),
        ("def sweep():\n  while True: yield {}", "", f"more than {MOST_POINTS:,} points"),
        (
            "def sweep_a(): return ({'a': a} for a in range(99_000))\nsweep_b = sweep_a",
            "a,b",
            f"more than {MOST_POINTS:,} points",
        ),
    ],
)
def test_bad_sweeps_are_refused(points_of, text, argument, message):
    with pytest.raises(UserError, match=message):
        points_of(text, argument)


@pytest.mark.parametrize("name", shipped_names("sweeps"))
def test_shipped_sweeps_fit_their_config(name):
    config = {"invariance": "isa"}.get(name, "dit")
    points = read_points(Script.find(name, "sweeps"))
    configs = {diffuse.load_config(config, point.overrides).to_json() for point in points}
    assert len(configs) == len(points) > 1
