"""Opens reports in Chromium, offline, and uses them."""

import json
import shlex
import shutil

import numpy as np
import pytest
from etils import epath
from made_runs import make_run, make_sweep

from diffuse import pictures, pixels
from diffuse.cli.main import main

MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">&amp;<b>%{y}'
WIDE, NARROW = 1280, 360
RATES = (0.01, 0.001, 1e-05, 0.25, -0.5, 10, 2)


@pytest.fixture(scope="module")
def mailed(tmp_path_factory):
    """Returns a function that opens a folder's report. Alone elsewhere, it leans on no file."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    names = ("chromium-headless-shell", "chromium", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium, which .ci/system-packages installs")
    faults = []

    def open_report(folder):
        assert main(["report", str(folder)]) == 0
        alone = shutil.move(folder / "report.html", tmp_path_factory.mktemp("alone"))
        page = browser.new_page(offline=True, viewport={"width": WIDE, "height": 3000})
        page.set_default_timeout(240_000)
        page.faults, page.requests_made = faults, []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: note.type == "error" and faults.append(note.text))
        page.on("request", lambda request: page.requests_made.append(request.url))
        page.goto(f"file://{alone}")
        page.locator(".curves .scatterlayer .trace").first.wait_for()
        return page

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, timeout=240_000)
        yield open_report
        browser.close()
    assert faults == []


@pytest.fixture(scope="module")
def page(mailed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    sweep = make_sweep(
        folder,
        [
            ({"rate": 10, "name": MARKUP}, "done", {"score": 3.0, "classes": [MARKUP]}),
            ({"rate": 9, "name": MARKUP}, "done", {"score": 5.0}),
            ({"rate": 1e-4, "name": "猫"}, "dropped", {"score": 40.0, "saved": 20}),
            ({"rate": 200, "name": "猫"}, "failed", {"saved": 10}),
        ],
    )
    (sweep.trials[3].folder / "output.log").write_text("old\n" * 99 + f"error: {MARKUP}\n")
    return mailed(folder)


@pytest.fixture(scope="module")
def grid(mailed, tmp_path_factory):
    """14 points, best first. The nth scores n, ends at a loss of n, and last draws 100 + n."""
    folder = tmp_path_factory.mktemp("grid")
    fields = [{"aux.learning_rate": rate, "seed": seed} for rate in RATES for seed in (0, 1)]
    points = [(each, "done", {"score": n, "loss": n}) for n, each in enumerate(fields, 1)]
    points += [({"aux.learning_rate": 3, "seed": seed}, "pending", None) for seed in (0, 1)]
    for n, trial in enumerate(make_sweep(folder, points).trials[:14], 1):
        pixels.write_png(trial.folder / "samples/000000030.png", np.full((9, 9, 1), 100 + n, "u1"))
    return mailed(folder)


@pytest.fixture(scope="module")
def runs(mailed, tmp_path_factory):
    """Unrelated runs with pages of their own, three of which draw large pictures."""
    folder = epath.Path(tmp_path_factory.mktemp("runs"))
    noise = np.random.default_rng(0).integers(256, size=(8, 128, 128, 3), dtype=np.uint8)
    drawn = {
        "a #1?": pixels.grid(pictures.with_captions(noise, ["a red circle"] * 8), 8),
        "javascript:b": pictures.cards(pictures.columns("sample", noise[:, :32, :32])).grid(8),
        "c": pixels.grid(noise, 8),
    }
    # These two differ only in the middle.
    long = [f"{'x' * 70}-{n}-{'x' * 70}" for n in (10, 2)]
    for index, name in enumerate([*drawn, *long]):
        config = {f"a_long_name_of_field_{i}": f"{name} {i}" for i in range(30)}
        run = make_run(folder / name, score=index + 1, config=config)
        (run / "report.html").write_text("Its own page.")
        if name in drawn:
            pixels.write_png(run / "samples/000000030.png", drawn[name])
    for seed in (0, 1):
        make_run(folder / f"unscored{seed}", config={"seed": seed})
    (make_run(folder / "damaged") / "config.json").write_text("{")
    return mailed(folder)


def chart(within, title):
    return within.locator(f"figure:has(> figcaption:text-is('{title}')) .chart").first


def last_losses(within):
    chart(within, "loss").scroll_into_view_if_needed()
    chart(within, "loss").locator(".scatterlayer").wait_for(state="attached")
    return chart(within, "loss").evaluate(
        "c => c.data.filter(t => t.visible !== false).map(t => t.y.at(-1))"
    )


def greys(within):
    return within.locator(".gallery img:visible").evaluate_all(
        """images => Promise.all(images.map(async image => {
            await image.decode();
            const canvas = new OffscreenCanvas(1, 1).getContext("2d");
            canvas.drawImage(image, 0, 0);
            return canvas.getImageData(0, 0, 1, 1).data[0];
        }))"""
    )


def column(page, header, table=".results"):
    number = page.locator(f"{table} th").all_text_contents().index(header) + 1
    return page.locator(f"{table} td:nth-child({number})").all_text_contents()


def compared(page):
    return page.locator("section > .view")


def follow(page, name):
    page.get_by_role("link").filter(has_text=name).first.click()
    return page.locator(".run:target")


def resized(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    return page


def test_it_opens_with_no_fault_and_no_request(page):
    assert page.faults == []
    assert [url for url in page.requests_made if not url.startswith("data:")] == [page.url]


def test_charts_show_the_curves_and_the_score_against_each_field(page):
    assert chart(page, "loss").locator(".scatterlayer .trace").count() == 4
    assert chart(page, "fid against name").locator(".scatterlayer .point").count() == 3
    plotted = chart(page, "fid against rate").evaluate("c => c.data.map(t => [t.x, t.y])")
    assert sorted(plotted) == [[[1e-4], [40]], [[9, 10], [5, 3]]]


def test_the_table_sorts_numbers_as_numbers(page):
    assert column(page, "rate") == ["10", "9", "0.0001", "200"]
    page.get_by_role("button", name="rate").click()
    assert column(page, "rate") == ["0.0001", "9", "10", "200"]
    for _ in range(2):
        page.get_by_role("button", name="fid").click()
    assert column(page, "fid") == ["40", "5", "3", ""]


def test_the_slider_moves_every_point_s_samples(page):
    assert greys(compared(page)) == [30, 30, 20, 10]
    compared(page).get_by_role("slider").press("ArrowLeft")
    assert greys(compared(page)) == [20, 20, 20, 10]
    assert compared(page).locator("output").text_content() == "20"


def test_each_row_leads_to_the_command_that_repeats_it(page):
    words = shlex.split(follow(page, "rate=10 ").locator(".command").text_content())
    assert json.loads(words[-1].removeprefix("--sweep_config=")) == {"rate": 10, "name": MARKUP}


def test_the_user_s_text_stays_text(page):
    assert follow(page, "rate=200").locator(".log").inner_text().endswith(f"old\nerror: {MARKUP}")
    assert page.title().endswith("diffuse")
    assert page.locator("img[src=x], b, svg a").count() == 0
    assert MARKUP in column(page, "name")
    assert f"rate=9 name={MARKUP}" in column(page, "point")
    assert page.locator("dd", has_text=MARKUP).count() == 1
    assert f"name={MARKUP}" in chart(page, "fid against rate").text_content()
    assert page.locator("h4 + .log").text_content().endswith(f"old\nerror: {MARKUP}")


def test_the_tick_boxes_choose_curves_and_samples(grid):
    assert last_losses(compared(grid)) == list(range(1, 11))
    assert greys(compared(grid)) == list(range(101, 111))
    grid.get_by_label("learning_rate=0.01 seed=1").uncheck()
    grid.get_by_label("learning_rate=2 seed=0").check()
    chosen = [1, *range(3, 11), 13]
    assert last_losses(compared(grid)) == chosen
    assert chart(grid, "loss").locator(".scatterlayer .trace").count() == len(chosen)
    assert greys(compared(grid)) == [100 + n for n in chosen]


@pytest.mark.parametrize(("name", "n"), [("rate=0.01 seed=1", 2), ("rate=2 seed=1", 14)])
def test_a_name_leads_to_that_point_s_score_curves_and_samples(grid, name, n):
    run = follow(resized(grid, WIDE), name)
    assert name in run.locator("summary").first.text_content()
    assert abs(run.bounding_box()["y"]) < 2
    assert run.locator("dt:text-is('fid') + dd").inner_text() == str(n)
    assert (last_losses(run), greys(run)) == ([n], [100 + n])


def test_a_point_s_slider_moves_only_its_own_samples(grid):
    before, run = greys(compared(grid)), follow(grid, "rate=0.001 seed=0")
    run.get_by_role("slider").press("Home")
    assert (greys(run), greys(compared(grid))) == ([10], before)
    grid.reload()
    assert greys(run) == [103]


def test_names_sort_by_the_numbers_in_them(grid, runs):
    for header, table in (("point", ".results"), ("setting", ".seeds")):
        grid.get_by_role("button", name=header).click()
        rates = [float(rate) for rate in column(grid, "aux.learning_rate", table)]
        assert rates == sorted(rates) and set(rates) >= set(RATES)
    runs.locator(".results th").first.click()
    assert [name.strip("x") for name in column(runs, "run")[-2:]] == ["-2-", "-10-"]


def test_each_mean_has_a_name_and_seeds(grid, runs):
    rows = zip(*(column(grid, name, ".seeds") for name in ("setting", "seeds", "fid")), strict=True)
    assert set(rows) == {
        (f"learning_rate={rate}", "2", f"{1.5 + 2 * n} ± 0.71") for n, rate in enumerate(RATES)
    }
    seeds = dict(zip(column(runs, "runs", ".seeds"), column(runs, "seeds", ".seeds"), strict=True))
    assert (seeds["unscored0, unscored1"], seeds["c"], seeds["damaged"]) == ("2", "1", "1")


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_whole_names_and_the_score_are_in_view(grid, runs, width):
    for page in (resized(grid, width), resized(runs, width)):
        for names in (".results .name", ".seeds .name", ".legend label"):
            texts = page.locator(names).all_inner_texts()
            assert len(set(texts)) == len(texts) > 1
            is_whole = "e => e.scrollWidth <= e.clientWidth && e.offsetWidth < innerWidth"
            assert page.locator(names).evaluate_all(f"all => all.every({is_whole})")
        for score in page.get_by_role("button", name="fid").all():
            assert score.evaluate("button => button.getBoundingClientRect().right") < width
    assert len(set(filter(None, column(runs, "a_long_name_of_field_0")))) == 5


def test_a_name_stays_in_view_beside_many_fields(runs):
    assert runs.get_by_text("Score against setting").count() == 0
    name = runs.get_by_role("link", name="a #1?")
    before = name.bounding_box()
    assert runs.locator(".scroll").first.evaluate("box => (box.scrollLeft = 2e3, box.scrollLeft)")
    assert name.bounding_box() == before


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_only_pictures_without_text_are_shrunk(runs, width):
    images = compared(resized(runs, width)).locator("img:visible")
    captioned, headed, bare, *_ = images.evaluate_all(
        "all => all.map(i => [i.naturalWidth, i.width])"
    )
    assert (captioned, headed) == ([8 * 129 + 1] * 2, [8 * 97 + 1] * 2)
    assert bare[0] == 900 and bare[1] < min(width, 400)


def test_a_mailed_copy_has_no_dead_link(page, grid, runs):
    for each in (page, grid, runs):
        targets = each.locator("a[href]").evaluate_all(
            "all => all.map(a => a.getAttribute('href'))"
        )
        names = each.locator("[id]").evaluate_all("all => all.map(part => '#' + part.id)")
        assert targets and set(targets) <= set(names)
    assert follow(runs, "javascript:b").locator("dt:text-is('fid') + dd").inner_text() == "2"
