"""The report's page in a real browser."""

import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

import tiny
from headrace import Trainer
from headrace.analysis.learning.finding import Finding, LearningVerdict
from headrace.analysis.report.comparison import Comparison
from headrace.analysis.report.page import write_comparison, write_page
from headrace.analysis.report.reading import read_run
from headrace.diagnose.failure import Cause, Failure
from report_runs import answer, stored_run, write_lines

HOSTILE = (
    "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder, data):
    out = tmp_path_factory.mktemp("finished")
    settings = tiny.make_config(model_folder(), data, eval={"every": 2, "data": data})
    with Trainer(settings, out) as trainer:
        trainer.fit()
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="module")
def show():
    # The browser must not look anything up, not even its maker's services.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, chromium_sandbox=os.getuid() != 0
        )

        def opened(path):
            page, problems = browser.new_page(offline=True), []
            page.on("pageerror", problems.append)
            page.on("request", lambda request: problems.append(request.url))
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-drawn]")
            assert problems == [path.as_uri()]
            return page

        yield opened
        browser.close()


def colored_pixels(chart):
    """Count a chart's pixels that are not grey, which only its lines and marks are."""
    return chart.locator("canvas").evaluate("""canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.filter((red, at) => at % 4 === 0 && data[at + 3] > 64
            && Math.abs(red - data[at + 2]) > 80).length;
    }""")


def assert_only_text(page, title):
    assert page.locator("img").count() == 0
    assert page.title() == f"{title} · Headrace"


def test_the_page_draws_every_chart_and_model_output_stays_text(run, show):
    groups = tiny.read_rows(run / "groups.jsonl")
    groups[0]["completions"][0] = groups[0]["prompt"] = HOSTILE
    tiny.write_rows(run / "groups.jsonl", groups)
    metrics = tiny.read_rows(run / "metrics.jsonl")
    metrics[-1] |= {f"rewards/{HOSTILE}": 1, "policy/grad_norm": 3e38}
    tiny.write_rows(run / "metrics.jsonl", metrics)
    finding = Finding("reward_hacking", 2, "it is hacked", "fix it", [HOSTILE], [HOSTILE])
    learning = LearningVerdict("problem", "it goes wrong", [], [finding], [HOSTILE])
    page = show(write_page(replace(read_run(run), learning=learning)))

    assert page.locator("section").first.get_attribute("id") == "learning"
    assert page.text_content("#learning").count(HOSTILE) == 3
    assert "Finished" in page.inner_text("#status")
    charts = page.locator(".chart").all()
    assert len(charts) == 15
    assert all(map(colored_pixels, charts))
    assert HOSTILE in page.inner_text("#training")
    charts[0].locator(".u-over").hover()
    expect(charts[0].locator(".tooltip")).to_contain_text("reward hacking, step 2")
    page.fill("#group", "0")
    assert page.locator("#texts pre").first.inner_text() == HOSTILE
    assert_only_text(page, "run")


def test_held_out_answers_open_at_the_rows_that_turned_wrong(run, show):
    texts = {"set": HOSTILE, "prompt": HOSTILE, "completions": [HOSTILE], "reasons": [HOSTILE]}
    for step, is_trained in [(0, False), (4, True)]:
        lines = [answer(row, is_trained) for row in range(1, 8)]
        write_lines(run / f"evals/step-{step}.jsonl", [*lines, answer(0, not is_trained, **texts)])
    page = show(write_page(read_run(run)))
    assert page.inner_text("[aria-pressed=true]") == "Right to wrong (1)"
    assert page.inner_text("#rows").count(HOSTILE) == 6
    assert_only_text(page, "run")
    page.click("text=Wrong to right (7)")
    page.click("text=Show more")
    assert page.locator(".row").last.locator(".answer pre").all_inner_texts() == [
        "wrong 7",
        "right 7",
    ]


def test_three_runs_fit_a_phone_and_their_names_and_settings_stay_text(tmp_path, show):
    name = "<img src=x onerror=document.title=1>" + "long" * 30
    folders = [stored_run(tmp_path / f"seed-{seed}", seed=seed) for seed in (0, 1)]
    folders.append(stored_run(tmp_path / name, llm={"stop": [HOSTILE]}))
    page = show(write_comparison(Comparison(list(map(read_run, folders)))))
    assert "</script>" in page.inner_text("#settings")
    assert page.locator(".key button").all_inner_texts() == ["seed-0, seed-1", name]
    chart = page.locator(".chart").first
    for width in (1400, 400):
        page.set_viewport_size({"width": width, "height": 900})
        chart.locator(".u-over").hover(position={"x": 9, "y": 50})
        expect(chart.locator(".tooltip")).to_contain_text(name)
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert_only_text(page, "3 runs compared")
    for button in page.locator(".key button").all():
        assert colored_pixels(chart)
        button.click()
    assert not colored_pixels(chart)


def test_a_crashed_run_leads_with_its_failure_despite_torn_files(run, show):
    failure = Failure("exception", "rollout-0 died", cause=Cause("ValueError", HOSTILE))
    (run / "failure.json").write_text(failure.to_json())
    for path in run.glob("*.jsonl"):
        path.write_bytes(path.read_bytes()[:-20])
    page = show(write_page(read_run(run)))
    assert page.locator("section").first.get_attribute("id") == "failure"
    assert HOSTILE in page.inner_text("#failure")
