"""The benchmark's driver, with a scripted worker in place of the one that needs a GPU."""

import importlib
import json
import os
import sys
import threading

import pytest
from checkout import ROOT

import kiln

BENCH = ROOT / "scripts/bench"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_run_goes_on_past_a_hang_and_a_crash(load, monkeypatch, tmp_path):
    run, results = load("run"), load("results")

    def scripted(jobs, top, pace, driver):
        for job in jobs:
            for plan in job.forced:
                driver.send(plan)
                if plan not in job.failed:
                    threading.Event().wait() if plan == "hangs" else os._exit(1)
            timings = [results.Timing(side, failure=why) for side, why in job.failed.items()]
            timings += [results.Timing("kiln", us=1), results.Timing("slow", True, us=99)]
            timings += [results.Timing("fast", True, us=2 if job.forced else 8)]
            driver.send(results.Result(job.set, job.case, timings))

    (tmp_path / "plans.json").write_text(json.dumps({"1x6144x4096": ["hangs", "crashes"]}))
    flags = [f"--plans={tmp_path / 'plans.json'}", "--timeout=1", f"--out={tmp_path}", "--no-plot"]
    monkeypatch.setattr(sys, "argv", ["run.py", "bf16 16?x6144", *flags])
    monkeypatch.setattr(run, "start_worker", scripted)
    assert run.main() == 1

    first, second = json.loads((tmp_path / "results.json").read_text())
    assert [timing["failure"] for timing in first["timings"][:2]] == ["hung", "stopped the worker"]
    assert (first["speedup"], second["speedup"]) == (2, 8)
    assert (tmp_path / "table.txt").read_text().split()[-4:] == ["gemm_bf16", "2/2", "4.000", "2.000"]


def test_every_case_has_a_plan_on_an_h100(load):
    pytest.importorskip("torch")
    session = kiln.Session(gpu="h100")
    fixed = [line.split(",") for line in (BENCH / "cases.csv").read_text().splitlines()[1:]]
    for name, case in fixed + load("draws").draw_cases(0, 3):
        workload = load("sets").SETS[name](case)
        assert session.explain(workload.graphs[""], workload.dims).plans, case


def test_a_seed_decides_the_drawn_cases(load):
    draw = load("draws").draw_cases
    assert draw(1, 100) == draw(1, 100) != draw(2, 100)
    rows = [int(case.split("x")[0]) for name, case in draw(1, 1000) if name == "gemm_drawn"]
    assert min(rows) == 1 and 15000 < max(rows) <= 16384
    assert 450 < sum(m <= 128 for m in rows) < 550


def test_sustained_runs_go_there_and_back(load, monkeypatch):
    pytest.importorskip("torch")
    measure, order = load("measure"), []
    monkeypatch.setattr(measure, "sustain", lambda graph, pace: order.append(graph) or len(order))
    times = measure.time_graphs({"a": "A", "b": "B"}, load("results").Pace(1, 1, alternate=False))
    assert (order, times) == (list("BABBA"), {"a": 3.5, "b": 3.5})


def test_the_check_sees_one_wrong_element(load):
    torch = pytest.importorskip("torch")
    expected = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    got = expected.bfloat16()
    assert load("measure").largest_error(got, expected) < 0.01
    for wrong in (expected[3, 5] + 0.2, torch.nan):
        got[3, 5] = wrong
        assert not load("measure").largest_error(got, expected) <= 0.03
