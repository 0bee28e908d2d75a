"""kiln.Session and kiln.Plan, as far as they go without a GPU."""

import threading
from datetime import timedelta

import pytest

import kiln


@pytest.fixture
def session(tmp_path):
    return kiln.Session(tmp_path / "cache", gpu="h100", mode="fallback")


def test_warm_list_and_clear(session, graph, tmp_path):
    steps = []
    first = session.warm([graph], progress=lambda plan, done, total: steps.append((plan.name, done, total)))
    assert (first.compiled, first.hits, steps) == (1, 0, [("small", 1, 1)])
    assert first.plans[0].kernels[0].registers > 0

    other = kiln.Session(tmp_path / "cache", gpu="h100", mode="fallback", compile=False)
    assert other.warm([graph]).hits == 1
    assert repr(other.counters()) == "Counters(hits=1, misses=0, compiles=0)"
    assert [plan.key for plan in other.list()] == [first.plans[0].key]
    assert other.clear(older_than=timedelta(days=1)) == 0
    assert other.clear([first.plans[0].key[:8]]) == 1
    assert session.list() == []


def test_a_pinned_bucket_is_not_tuned(session, graph):
    (pin,) = session.pin(graph, "general_gemm")
    assert (pin.sizes, pin.fault) == ("m=9..16", "")
    tuned = session.tune([graph], candidates=2, budget=0.01)
    assert (tuned.timed, tuned.plans[0].pinned, tuned.plans[0].margin) == (0, True, None)
    assert session.unpin([each.key for each in session.pins()]) == 1
    with pytest.raises(kiln.InputError, match="budget is 60000 ms"):
        session.tune([graph], budget=timedelta(minutes=1))


def test_a_miss_that_may_not_compile_names_the_graph(graph, tmp_path):
    plan = kiln.Session(tmp_path, gpu="h100", compile=False).plan(graph)
    with pytest.raises(kiln.Error, match="small") as caught:
        plan.workspace_bytes({"m": 16})
    assert caught.value.code == kiln.ErrorCode.NOT_CACHED
    assert not isinstance(caught.value, ValueError)


def test_explain_compiles_nothing_and_its_plans_can_be_forced(session, graph):
    name = session.explain(graph, {"m": 16}).plans[-1].plan
    assert session.counters().compiles == 0
    session.plan(graph, name).workspace_bytes({"m": 16})
    assert [plan.plan for plan in session.list()] == [name]


def test_other_threads_run_while_a_plan_compiles(session, graph):
    """Were the GIL held, this thread would see the plan neither started nor finished, and then both."""
    seen = set()
    plan = session.plan(graph)
    compiling = threading.Thread(target=plan.workspace_bytes, args=({"m": 16},))
    compiling.start()
    while compiling.is_alive():
        seen.add(session.counters().compiles)
        compiling.join(0.001)
    assert session.counters().compiles == 1
    assert 0 in seen


def test_an_exception_in_progress_comes_back_unchanged(session, graph):
    with pytest.raises(ZeroDivisionError):
        session.warm([graph], {"m": [1, 4096]}, jobs=2, progress=lambda *_: 1 / 0)


def test_the_log_goes_to_the_sink(graph, tmp_path):
    lines = []
    options = {"gpu": "h100", "mode": "fallback", "log_level": "info"}
    kiln.Session(tmp_path, log_sink=lambda *line: lines.append(line), **options).warm([graph])
    assert any(level == "info" and "small" in message for level, message in lines)


@pytest.mark.parametrize("option", [{"gpu": "h1000"}, {"mode": "fast"}, {"log_level": "loud"}])
def test_an_unknown_option_is_named(option):
    with pytest.raises(kiln.InputError, match=next(iter(option.values()))):
        kiln.Session(**option)


def test_execute_names_the_tensor_that_it_cannot_take(session, graph):
    plan = session.plan(graph)
    on_host = pytest.importorskip("numpy").zeros((16, 128), "float16")
    with pytest.raises(ValueError, match="got 1, but the graph has 3: x, w, y"):
        plan.execute([on_host])
    with pytest.raises(ValueError, match='"x" is missing'):
        plan.execute({"a": on_host, "w": on_host, "y": on_host})
    with pytest.raises(TypeError, match="x: expected a DLPack tensor, not list"):
        plan.execute([[1.0], on_host, on_host])
    for tensor in (on_host, pytest.importorskip("torch").from_numpy(on_host)):
        with pytest.raises(ValueError, match="x: the tensor is not on a CUDA device"):
            plan.execute([tensor] * 3)
