"""Verdicts, blame and the dashboard, in a real git repository, on a device with known costs and noise."""

import dataclasses
import json
import os
import random
import shutil
import subprocess
from contextlib import nullcontext

import pytest
from known import block, known_predictor, save
from simulated import graph_ms
from trained import TimedByFormula, small_cnn

from host import cli
from host.commands import check
from host.devices import open_device

LAYERS = (16,) * 11  # ten equal layers after the first, so one more is a tenth slower


@pytest.fixture(scope="module")
def real():
    with open_device() as device:
        yield device


class Project:
    def __init__(self, folder, device, capsys):
        self.folder, self.device, self.capsys, self.seconds = folder, device, capsys, 1_700_000_000
        self.git("init", "-q")
        (folder / "suite.toml").write_text('models."<i>net</i>".path = "net.tflite"')

    def git(self, *args):
        self.seconds += 3600
        when = {"GIT_COMMITTER_DATE": f"{self.seconds} +0000", "GIT_CONFIG_GLOBAL": os.devnull}
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *args]
        return subprocess.run(command, env={**os.environ, **when}, check=True, capture_output=True, text=True).stdout

    def commit(self, widths=LAYERS, subject="Change", seed=0):
        (self.folder / "net.tflite").write_bytes(small_cnn(widths, seed=seed))
        self.git("add", "suite.toml", "net.tflite")
        self.git("commit", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD").strip()

    def lathost(self, *args):
        self.capsys.readouterr()
        status = cli.run([*args, "--json"])
        return {**json.loads(self.capsys.readouterr().out)["cells"][0], "status": status}

    def check(self, *args):
        return self.lathost("check", *args)


@pytest.fixture
def project(tmp_path, monkeypatch, capsys, real):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    monkeypatch.chdir(tmp_path)
    made = Project(tmp_path, TimedByFormula(real, slow_share=0.4, noise=0.02), capsys)
    monkeypatch.setattr(check, "open_device", lambda spec, agent_args: nullcontext(made.device))
    return made


def test_thirty_reruns_on_a_noisy_device_raise_no_alarm(project):
    project.commit()
    assert project.check()["verdict"] == "no baseline"
    for rerun in range(30):
        if rerun % 3 == 0:
            project.commit(seed=rerun)  # retrained: another file, as fast as before
        found = project.check()
        assert (found["status"], found["verdict"]) == (0, "similar")


def test_a_tenth_more_is_blamed_on_its_commit_and_layer_until_it_is_accepted(project):
    good = project.commit()
    project.check()
    bad = project.commit((*LAYERS, 16), "Add a layer")
    first = project.check()
    assert (first["status"], first["verdict"], first["change"]) == (1, "regressed", pytest.approx(0.1, abs=0.02))
    (layer,) = first["layers"]
    assert (layer["before"], layer["after"]) == ("", "CONV_2D float32 1x16x16x16, 16x3x3x16 -> 1x16x16x16")
    assert layer["change_ms"] == pytest.approx(0.0318, rel=0.35)
    project.commit((*LAYERS, 16), "Something else")
    for found in (project.check(), project.lathost("history")):
        assert (found["verdict"], found["first_bad_commit"], found["last_good_commit"]) == ("regressed", bad, good)
    assert project.check("--accept")["status"] == 0
    assert project.check()["verdict"] == "similar"


def test_checking_a_skipped_commit_narrows_the_blame(project):
    project.commit()
    project.check()
    skipped = project.commit((*LAYERS, 16))
    last = project.commit((*LAYERS, 16))
    assert project.check()["first_bad_commit"] == last
    project.git("checkout", skipped)
    project.check()
    project.git("checkout", last)
    assert project.lathost("history")["first_bad_commit"] == skipped


def test_steps_within_the_band_add_up_to_a_regression(project):
    verdicts = []
    for extra in range(4):
        project.commit((16,) * (45 + extra))
        verdicts.append(project.check()["verdict"])
    assert verdicts == ["no baseline", "similar", "similar", "regressed"]


def test_an_improvement_becomes_the_baseline_of_its_own_branch_only(project):
    start = project.commit()
    project.check()
    (project.folder / "net.tflite").write_bytes(small_cnn(LAYERS[:5]))
    assert project.check()["verdict"] == "improved"  # and never committed
    project.commit(LAYERS[:8])
    assert project.check()["verdict"] == "improved"
    project.commit()
    assert project.check()["verdict"] == "regressed"
    project.git("checkout", start)
    project.commit(subject="Another branch")
    assert project.check()["verdict"] == "similar"


def test_an_unchanged_file_regresses_only_if_it_stays_slow_and_the_device_is_not_slow_as_a_whole(project, real):
    def device(model_factor, other_factor, until_s=1e9):
        def cost_ms(graph):
            return graph_ms(graph) * (model_factor if len(graph.nodes) > 1 else other_factor)

        made = project.device = TimedByFormula(real, cost_ms)
        made.slowdown = lambda: 1.0 if made.seconds < until_s else 1 / model_factor
        return made

    project.commit()
    device(1, 1)
    project.check()
    warm = device(1.15, 1.15) and project.check()
    assert warm["verdict"] == "similar" and "whole device is 15% slower" in warm["message"]
    hot = device(1.9, 1.9) and project.check()
    assert (hot["status"], hot["performance"], hot["failed_stage"], hot["latency_ms"]) == (1, "busy", None, None)
    found = device(1.1, 1) and project.check()
    assert found["verdict"] == "regressed" and "model file is not the cause" in found["message"]
    assert project.device.seconds > 10
    assert (device(1.1, 1, until_s=5) and project.check())["verdict"] == "similar"


def test_a_clock_that_steps_between_two_speeds_is_neither_a_gain_nor_a_loss(project, real):
    project.commit()
    device = project.device = TimedByFormula(real, noise=0.003)
    device.slowdown = lambda: 1.08 if random.Random(device.seconds // 1.3).random() < 0.7 else 1.0
    assert {project.check()["verdict"] for _ in range(20)} == {"no baseline", "similar"}


def test_another_kind_of_machine_never_compares_times_but_still_catches_a_slower_file(project, real):
    project.commit()
    project.check()
    project.device = TimedByFormula(real, lambda graph: 3 * graph_ms(graph))
    project.device.info = dataclasses.replace(project.device.info, cpu="slower")
    assert project.check()["verdict"] == "no baseline"
    project.commit((*LAYERS, 16))
    assert project.check()["change"] == pytest.approx(0.1, abs=0.02)


def test_a_latency_limit_fails_the_cell(project):
    (project.folder / "suite.toml").write_text('models.net = { path = "net.tflite", max_latency_ms = 0.2 }')
    project.commit()
    found = project.check()
    assert (found["status"], found["performance"]) == (1, "failed") and "limit of 0.2 ms" in found["message"]


@pytest.mark.parametrize("mishap", ["its file is lost", "it is amended", "the next is dated before it"])
def test_a_regression_is_found_whatever_befalls_the_baselines_commit(project, mishap):
    project.commit()
    project.check()
    if mishap == "its file is lost":
        shutil.rmtree(project.folder / "lathost-workspace" / "baselines")
    elif mishap == "it is amended":
        project.git("commit", "--amend", "-m", "Reworded")
    else:
        project.seconds -= 10**6
    project.commit(LAYERS * 3)
    found = project.check()
    assert (found["status"], found["verdict"]) == (1, "regressed") and found["change"] > 1.5


def test_a_cell_whose_history_cannot_be_used_fails_with_the_reason_until_it_is_accepted(project, real):
    project.commit()
    project.check()
    shutil.rmtree(project.folder / "lathost-workspace" / "baselines")
    project.device.info = dataclasses.replace(project.device.info, cpu="another")
    project.commit(LAYERS * 3)
    found = project.check()
    assert found["status"] == 1 and "missing from the workspace" in found["message"]
    assert [project.check("--accept")["status"], project.check()["status"]] == [0, 0]


@pytest.mark.parametrize(("limit_ms", "status"), [(0.48, 1), (0.52, 0)])
def test_a_limit_on_a_prediction_means_the_same_in_a_suite_as_in_predict(project, limit_ms, status):
    save(known_predictor(), project.folder / "p.json")
    save(block(), project.folder / "net.tflite")  # 0.463 ms, and at most 0.512
    suite = f'targets.desk.predictor = "p.json"\nmodels.net = {{ path = "net.tflite", max_latency_ms = {limit_ms} }}'
    (project.folder / "suite.toml").write_text(suite)
    assert project.check()["status"] == cli.run(["predict", "p.json", "net.tflite", f"--max-ms={limit_ms}"]) == status


def test_the_dashboard_shows_each_series_in_a_browser_and_keeps_names_as_text(project):
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("chromium is not installed")
    project.device.slow_share = 0
    for widths in (LAYERS, LAYERS, (*LAYERS, 16)):
        bad = project.commit(widths, "<script>document.title = 'ran'</script>")
        project.check()
    project.lathost("history", "--html", "history.html")
    with playwright.sync_playwright() as driver:
        page, requests = driver.chromium.launch(executable_path=program).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((project.folder / "history.html").as_uri())
        assert (page.title(), len(requests), page.locator("script, h3 i").count()) == ("Suite history", 1, 0)
        assert page.locator("figure h3").all_inner_texts() == ["<i>net</i>"]
        heights = [dot.bounding_box()["y"] for dot in page.locator("figure g.c0 circle").all()]
        assert len(heights) == 3 and heights[2] < min(heights[:2]) - 20
        failures = page.locator("#failures").inner_text()
        assert f"first bad: {bad[:8]} <script>" in failures and "added CONV_2D" in failures
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
