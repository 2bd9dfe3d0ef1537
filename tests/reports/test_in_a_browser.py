"""Opens a report in Chromium, offline, and uses it."""

import json
import shlex
import shutil

import pytest
from made_runs import make_run, make_sweep

from diffuse.cli.main import main

MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">&amp;<b>%{y}'


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the `browser` group")
    names = ("chromium-headless-shell", "chromium", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium, which .ci/system-packages installs")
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
    assert main(["report", str(folder)]) == 0
    # Alone in a folder, it can lean on no other file.
    alone = shutil.move(folder / "report.html", tmp_path_factory.mktemp("alone"))

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, timeout=240_000)
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 3000})
        page.set_default_timeout(240_000)
        page.faults, page.requests_made = [], []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda note: note.type == "error" and page.faults.append(note.text))
        page.on("request", lambda request: page.requests_made.append(request.url))
        page.goto(f"file://{alone}")
        page.locator(".curves .scatterlayer .trace").first.wait_for()
        yield page
        browser.close()


def chart(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True)).locator(".chart")


def column(page, header):
    number = page.locator(".results th").all_text_contents().index(header) + 1
    return page.locator(f".results td:nth-child({number})").all_text_contents()


def test_it_opens_with_no_fault_and_no_request(page):
    assert page.faults == []
    assert [url for url in page.requests_made if not url.startswith("data:")] == [page.url]


def test_charts_show_the_curves_and_the_score_against_each_field(page):
    assert chart(page, "loss").locator(".scatterlayer .trace").count() == 4
    assert chart(page, "fid against name").locator(".scatterlayer .point").count() == 3
    plotted = chart(page, "fid against rate").evaluate("c => c.data.map(t => [t.x, t.y])")
    assert sorted(plotted) == [[[1e-4], [40]], [[9, 10], [5, 3]]]
    page.locator(".legend input").first.uncheck()
    assert chart(page, "loss").locator(".scatterlayer .trace").count() == 3


def test_the_table_sorts_numbers_as_numbers(page):
    assert column(page, "rate") == ["10", "9", "0.0001", "200"]
    page.get_by_role("button", name="rate").click()
    assert column(page, "rate") == ["0.0001", "9", "10", "200"]
    for _ in range(2):
        page.get_by_role("button", name="fid").click()
    assert column(page, "fid") == ["40", "5", "3", ""]


def test_the_slider_moves_every_point_s_samples(page):
    def shown():
        return page.locator(".gallery img:visible").evaluate_all(
            """images => images.map(image => {
                const canvas = new OffscreenCanvas(1, 1).getContext("2d");
                canvas.drawImage(image, 0, 0);
                return canvas.getImageData(0, 0, 1, 1).data[0];
            })"""
        )

    assert shown() == [30, 30, 20, 10]
    page.get_by_role("slider").press("ArrowLeft")
    assert shown() == [20, 20, 20, 10]
    assert page.locator(".gallery output").text_content() == "20"


def test_the_user_s_text_stays_text(page):
    assert page.title().endswith("diffuse")
    assert page.locator("img[src=x], b, svg a").count() == 0
    assert MARKUP in column(page, "name")
    assert page.locator("dd", has_text=MARKUP).count() == 1
    assert f"name={MARKUP}" in chart(page, "fid against rate").text_content()
    assert page.locator(".log").text_content().endswith(f"old\nerror: {MARKUP}")


def test_each_row_leads_to_the_command_that_repeats_it(page):
    page.get_by_role("link", name="rate=10 ").click()
    words = shlex.split(page.locator(".run .command:visible").text_content())
    assert json.loads(words[-1].removeprefix("--sweep_config=")) == {"rate": 10, "name": MARKUP}


def test_among_unrelated_runs_the_score_shows_and_each_name_leads_to_its_page(page, tmp_path):
    names = ["a #1?", "javascript:b", *"cdefgh"]
    for index, name in enumerate(names):
        config = {f"a_long_name_of_field_{i}": f"{name} {i}" for i in range(30)}
        assert main(["report", str(make_run(tmp_path / name, score=index + 1, config=config))]) == 0
    assert main(["report", str(tmp_path)]) == 0
    tab = page.context.browser.new_page(viewport={"width": 1000, "height": 700})
    tab.set_default_timeout(240_000)
    for name in names[:2]:
        tab.goto((tmp_path / "report.html").as_uri())
        assert tab.get_by_role("button", name="fid").bounding_box()["x"] < 500
        assert tab.get_by_text("Score against setting").count() == 0
        link = tab.get_by_role("link", name=name, exact=True)
        before = link.bounding_box()
        assert tab.locator(".scroll").first.evaluate(
            "box => (box.scrollLeft = 2e3, box.scrollLeft)"
        )
        assert link.bounding_box() == before
        link.click()
        tab.wait_for_url(lambda url: url != (tmp_path / "report.html").as_uri())
        assert tab.locator("h1").text_content() == name
