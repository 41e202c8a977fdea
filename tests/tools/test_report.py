"""The page as a real Chromium shows it."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from torch import nn

import toy
from commands import cli
from onward import OnwardError, Task, train
from onward.tools.report.curves import read_curves
from processes import call, onward
from runs import contents, metrics, to_line
from tools.line import Line
from trainer.toy import Toy, trained

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">{{ 7*7 }}<!--"
PLANTED = 123


class Sampled(Toy):
    def sample(self, model):
        return {"grid": torch.rand(4, 3, 8, 8), "words": HOSTILE}


class Patients(list):
    def describe(self, index):
        return f"patient {index}"


class Diabetes(Task):
    """scikit-learn's real data, with one answer that has lost its decimal point."""

    defaults: ClassVar = {"epochs": 1, "batch_size": 8, "threads": 1, "log": {"every": 1}}

    def model(self):
        return nn.Linear(10, 1)

    def data(self, split):
        inputs, answers = map(torch.Tensor, load_diabetes(return_X_y=True))
        answers[PLANTED] *= 100
        return Patients(zip(inputs, answers[:, None] / 100, strict=True)) if split == "train" else None

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def report(browser):
    """Opens the report on some runs. The page may ask for nothing but itself, and may log no error."""
    page, asked, errors = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_report(*runs):
        onward("report", *runs, "--out", "report.html").ok()
        page.goto(Path("report.html").absolute().as_uri())
        page.wait_for_selector(".plot .tick, #charts > p")
        return page

    yield open_report
    page.close()
    assert (errors, [url for url in asked if not url.startswith(("file:", "data:"))]) == ([], [])


def tip_at(page, element):
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return page.inner_text("#tip")


def tip_at_the_peak(page):
    place = page.evaluate("""() => {
        const path = document.querySelector(".plot .curve");
        const points = path.getAttribute("d").slice(1).split("L").map(p => p.split(",").map(Number));
        const peak = points.reduce((a, b) => (b[1] < a[1] ? b : a));
        return new DOMPoint(...peak).matrixTransform(path.getScreenCTM()).toJSON();
    }""")
    page.mouse.move(place["x"], place["y"])
    return page.inner_text("#tip")


@pytest.mark.slow
def test_the_report_shows_a_spike_replay_names_its_row_and_a_fork_goes_on_without_it(report):
    onward("train", f"{__file__}:Diabetes", "dir=run", "checkpoint.every=5", "checkpoint.keep=99").ok()
    losses = {row["step"]: row["loss"] for row in metrics("run")}

    step, loss = re.search(r"train, step ([0-9]+): (.*)", tip_at_the_peak(report("run"))).groups()
    found = json.loads(onward("replay", "run", "--step", step, "--json").ok().out)
    onward("fork", "run", "mended", f"skip_steps={step}").ok()
    onward("train", "mended").ok()

    assert float(loss) == pytest.approx(losses[int(step)]) and losses[int(step)] > 500
    assert found["confirmed"]
    assert max(found["examples"], key=lambda each: each["loss"])["description"] == f"patient {PLANTED}"
    assert PLANTED in metrics("mended", "skipped")[0]["examples"]
    mended = [row["loss"] for row in metrics("mended") if "loss" in row]
    assert len(mended) == len(losses) - 1 and max(mended) < 10


@pytest.mark.slow
def test_several_runs_with_their_marks_settings_times_and_samples(report):
    trained("runs/a", task=Sampled(), kill_at=("step", 9), log={"every": 1}).killed()
    trained("runs/a", task=Sampled(), optimizer={"lr": 0.1}, accept_changes=True).ok()
    trained("runs/b").ok()
    before = contents("runs")

    page = report("runs")

    loss = page.locator(".chart").first
    assert loss.locator(".legend span").all_inner_texts() == [
        f"runs/{name} {split}" for name in "ab" for split in ("valid", "train", "test")
    ]
    tip = tip_at(page, loss.locator("path.restart"))
    assert "runs/a, step 7: restarted after a kill" in tip and "optimizer.lr 0.02 → 0.1" in tip
    assert "runs/b, step 14: kept as best" in tip_at(page, loss.locator("text.best").first)
    assert page.locator("#differing tr").all_inner_texts()[1:] == [
        "task\tSampled\tToy",
        "optimizer.lr\t0.1\t0.02",
    ]
    lost = [row.locator("i.spent-7").bounding_box()["width"] for row in page.locator("#time .bar").all()]
    assert lost[0] > 0 == lost[1]
    assert page.locator("figure img").evaluate_all("all => all.map(image => image.naturalWidth)") == [16] * 4
    assert contents("runs") == before

    page.locator("#runs input").first.uncheck()
    assert (loss.locator(".curve").count(), loss.locator("path.restart").count()) == (3, 0)


@pytest.mark.slow
def test_dragging_zooms_and_a_double_click_goes_back(report):
    call(toy.train, "run", steps=100).ok()
    page = report("run")
    plot = page.locator(".plot").first
    box, whole = plot.bounding_box(), plot.locator(".curve").get_attribute("d")

    page.mouse.move(box["x"] + 200, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.up()
    assert 10 < plot.locator(".curve").get_attribute("d").count("L") < 25

    plot.dblclick()
    assert plot.locator(".curve").get_attribute("d") == whole
    page.locator(".chart input").first.check()
    assert plot.locator(".curve").get_attribute("d") != whole


@pytest.mark.slow
@pytest.mark.parametrize("last", [3000, 80_000, 2_500_000])
def test_no_label_of_an_axis_is_cut_off(report, last):
    call(toy.train, "run").ok()
    with open("run/metrics.jsonl", "ab") as log:
        log.write(to_line({"step": last, "split": "train", "loss": -12345.678}))

    plot = report("run").locator(".plot").first

    frame = plot.bounding_box()
    for box in (tick.bounding_box() for tick in plot.locator(".tick").all()):
        assert frame["x"] <= box["x"] <= frame["x"] + frame["width"] - box["width"]


@pytest.mark.slow
def test_the_users_text_stays_text(report):
    def log_and_fail(run, _objects):
        run.log(HOSTILE, **{HOSTILE: run.step, "bad": float("nan")})
        if run.step == 4:
            raise OnwardError(HOSTILE)

    name = HOSTILE.replace("/", "")
    call(toy.train, name, in_step=log_and_fail).refused()
    trained("b", task=Sampled(), epochs=1).ok()

    page = report(name, "b")

    assert page.title().startswith("<script><img src=x")
    assert page.locator("img:not([alt=grid])").count() == 0
    assert f"{name}\tfailed: {HOSTILE}" in page.inner_text("#runs")
    assert page.locator("figure pre").first.inner_text() == HOSTILE
    assert f"{name} {HOSTILE}, step 3: 2" in tip_at(page, page.get_by_label(HOSTILE))
    assert "NaN" in tip_at(page, page.get_by_label("bad"))


@pytest.mark.slow
def test_a_run_that_has_logged_nothing(report):
    call(toy.train, "run", steps=0).ok()

    assert report("run").inner_text("#charts") == "No number has been logged yet."


@pytest.mark.slow
def test_a_long_log_is_thinned_and_keeps_each_spike_at_its_step():
    values = np.random.default_rng(0).random(120_000)
    values[[7, 54_321, 54_322, 119_990]] = 50, -50, np.nan, np.inf
    rows = ({"step": step, "split": "train", "loss": value} for step, value in enumerate(values.tolist()))
    (log := Path("log")).write_bytes(b"".join(map(to_line, rows)) + b'{"step": 120000, "spl')

    curve = read_curves(log)["loss", "train"]

    assert 1000 < len(curve.steps) < 4000
    assert {0, 7, 54_321, 54_322, 119_990, 119_999} < set(curve.steps)
    assert np.array_equal(curve.values, values[curve.steps.astype(int)], equal_nan=True)


def test_bad_input_is_refused_and_nothing_is_written():
    call(toy.train, "run").ok()

    assert "ends in .html" in onward("report", "run", "--out", "run/metrics.jsonl").refused()
    assert "is not a run folder" in onward("report", "run", "nowhere").refused()
    assert os.listdir() == ["run"]


def test_only_an_earlier_report_is_replaced():
    train(Line(), dir="run")
    Path("mine.html").write_text("<!doctype html><title>Onward</title>")
    cli("report", "run", "--out", "a.html")
    first = Path("a.html").read_bytes()
    train(Line(), dir="run", epochs=2)

    cli("report", "run", "--out", "a.html")
    with pytest.raises(OnwardError, match="is not as `onward report` wrote it"):
        cli("report", "run", "--out", "mine.html")

    assert Path("a.html").read_bytes() != first
    assert Path("mine.html").read_text() == "<!doctype html><title>Onward</title>"
    assert sorted(os.listdir()) == ["a.html", "mine.html", "run"]
