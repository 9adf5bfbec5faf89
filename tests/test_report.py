"""`lathost report`, in a real browser."""

import dataclasses
import random
import shutil

import pytest
from known import block, known_predictor, lathost, save, unmeasured_model

from host.pages.report import report
from host.pages.report.matrices import coverage
from predictor import Network, Predictor, Target
from predictor.fusion import FusionRule

HOSTILE = "</title></svg><img src=x onerror=alert(1)>\"'&amp;"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def opened(browser, path, width=1280, scheme="light"):
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme, offline=True)
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    assert events == [path.as_uri()]
    return page


def test_a_swept_report_is_whole_and_fits_laptop_and_phone_in_light_and_dark(browser, swept, tmp_path, capsys):
    model, output = save(block(), tmp_path / "block.tflite"), tmp_path / "report.html"
    workspace = swept / "lathost-workspace"
    assert lathost(capsys, "report", swept / "predictor.json", model, "-o", output, "--workspace", workspace)[0] == 0
    assert str(tmp_path) not in output.read_text("utf-8")
    for width, scheme in ((1280, "light"), (1280, "dark"), (360, "light"), (360, "dark")):
        page = opened(browser, output, width, scheme)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        paper, ink = (
            page.evaluate(f"+getComputedStyle(document.body).{name}.match(/\\d+/)")
            for name in ("backgroundColor", "color")
        )
        assert (paper - ink if scheme == "light" else ink - paper) > 180
        boxes = page.evaluate("[...document.querySelectorAll('svg text')].map(each => each.getBoundingClientRect())")
        assert all(box["left"] >= 0 and box["right"] <= width and box["height"] > 10 for box in boxes)
    titles = ["Target", "Predicted against measured", "block.tflite", "Latency staircases", "Fusions", "Coverage"]
    assert page.locator("h2").all_inner_texts() == titles
    assert page.locator("#accuracy circle").count() > 10 and page.locator("#staircases circle").count() > 5
    assert page.locator("#fusions .matrix td span").count() > 5 and "CONV_2D" in page.locator("#coverage").inner_text()


def test_the_timeline_is_to_scale_and_the_report_works_from_the_predictor_alone(browser, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = save(block(), tmp_path / "a.tflite"), save(unmeasured_model(), tmp_path / "b.tflite"), "gone.tflite"
    code, _, err = lathost(capsys, "report", save(known_predictor(), tmp_path / "p.json"), *models, "--on-chip", "64K")
    assert code == 1 and "gone.tflite" in err and not (tmp_path / "lathost-workspace").exists()
    page = opened(browser, tmp_path / "report.html")
    first, second, third = page.locator("#models section").all()
    whole = first.locator(".timeline svg").bounding_box()["width"]
    shares = [bar.bounding_box()["width"] / whole for bar in first.locator("rect").all()]
    assert shares == pytest.approx([ns / 4632 for ns in (1152, 1296, 2176, 8)], abs=0.002)
    assert all(text in first.inner_text() for text in ("0.463 ms", "109.4 KiB", "Hint: 128", "4 of 5 activations"))
    assert "At least" in second.inner_text() and "TANH/float32" in second.inner_text()
    assert "No such file" in third.inner_text()
    assert page.locator("#staircases figure").count() == 6 and "no held-out" in page.locator("#accuracy").inner_text()


def test_names_from_models_and_predictors_stay_text(browser, tmp_path):
    known = known_predictor()
    predictor = known_predictor(
        target=Target(HOSTILE, HOSTILE, settings={HOSTILE: HOSTILE}),
        kernels={**known.kernels, f"{HOSTILE}/x{HOSTILE}": known.kernels["ADD/int8"]},
        fusions=(FusionRule((f"{HOSTILE}/int8",) * 2, 0),),
        evidence=dict.fromkeys(("governor", "swept_at", "networks", "adapted_from"), HOSTILE),
    )
    models = [(HOSTILE * 9, predictor.predict(block(name=HOSTILE[:40]))), ("other", HOSTILE)]
    (tmp_path / "report.html").write_text(report(predictor, models, {}), "utf-8")
    page = opened(browser, tmp_path / "report.html", 360)
    assert page.locator("img, script").count() == 0 and page.title() == f"Latency on {HOSTILE}"
    assert HOSTILE[:40] in page.locator("rect title").first.text_content()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_any_evidence_gives_a_page():
    rng = random.Random(0)
    keys = ["networks", "kernels", "pairs_ms", "count", "hits", "mean_error", "shares", "unsupported", "temperature_c"]
    keys += ["swept_s", "swept_at", "memory_bytes", "slow_share", "ADD/int8"]

    def anything(depth):
        kind = rng.random() if depth else 0
        if kind < 0.3:
            return rng.choice([0, -1, 1e18, 1e-300, 0.5, None, True, "x", [], [1, 1], [[0, 1], [1e18, 1e-8]], [[1, 1]]])
        return {key: anything(depth - 1) for key in keys} if kind < 0.8 else [anything(depth - 1) for _ in range(2)]

    for _ in range(200):
        predictor = known_predictor(kernels={"ADD/int8": known_predictor().kernels["ADD/int8"]})
        predictor.evidence.update({key: anything(2) for key in keys})
        assert "nan" not in report(Predictor.from_json(predictor.to_json()), [], {})


def test_the_page_stays_small_for_a_very_long_model():
    net, predictor = Network(), known_predictor()
    x = net.input(1, 4, 4, 16)
    for _ in range(20_000):
        x = net.conv(x, 16)
    assert len(report(predictor, [("long", predictor.predict(net.graph(x)))], {})) < 600_000


def test_only_an_earlier_page_is_overwritten(tmp_path, capsys):
    predictor = save(known_predictor(), tmp_path / "p.json")
    code, _, err = lathost(capsys, "report", predictor, "-o", predictor)
    assert code == 1 and "Choose another file" in err and Predictor.load(predictor) == known_predictor()
    assert [lathost(capsys, "report", predictor, "-o", tmp_path / "r.html")[0] for _ in range(2)] == [0, 0]


def test_a_family_that_was_never_swept_shows_no_error_figure():
    predictor = known_predictor()
    name = "Resize/float32 (mode=cubic)"
    predictor.kernels[name] = dataclasses.replace(predictor.kernels["ADD/float32"], corrected_only=True, error=0.77)
    assert "timed layers only" in str(coverage(predictor)) and "77%" not in str(coverage(predictor))
