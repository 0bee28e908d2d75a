"""kiln.Graph builds what the C++ builder does, and raises ordinary exceptions."""

import json

import pytest

import kiln


def ops_of(graph):
    return json.loads(graph.to_json())["ops"]


def test_a_graph_survives_json(graph):
    copy = kiln.Graph.from_json(graph.to_json())
    assert (copy.name, copy.tensor_names, copy.dims) == ("small", ["x", "w", "y"], {"m": [16]})
    assert json.loads(copy.to_json())["inputs"]["w"]["stride"] == [1, 128]


def test_ops_and_options_reach_the_graph():
    graph = kiln.Graph()
    x = graph.input("x", "torch.float16", [4, 8], align=4)
    scaled = graph.mul(graph.pointwise("tanh", [x]), graph.constant(2))
    graph.output("y", scaled, "f16", alias="x")
    graph.output("largest", graph.reduce(graph.cast(scaled, "bf16"), "amax", [1]), "f32")
    written = json.loads(graph.to_json())
    assert [op["op"] for op in written["ops"]] == ["tanh", "mul", "cast", "reduce"]
    assert (written["ops"][-1]["kind"], written["ops"][-1]["axes"]) == ("amax", [1])
    assert written["inputs"]["x"]["align"] == 4
    assert written["outputs"]["y"]["alias"] == "x"


def test_attention_options_reach_the_graph():
    graph = kiln.Graph()
    q, k, v = (graph.input(name, "bf16", ["b", "s", 2, 64]) for name in "qkv")
    lengths = graph.input("lengths", "i32", ["b"])
    o, lse, _ = graph.sdpa(q, k, v, causal="top_left", window=(7, 0), softcap=30, seqlens_kv=lengths)
    graph.output("o", graph.sdpa_merge((o, lse), (o, lse))[0], "bf16")
    attention, merge = ops_of(graph)
    assert (attention["causal"], attention["window"][0]) == ("top_left", 7)
    assert (attention["softcap"], attention["seqlens_kv"], merge["op"]) == (30, "lengths", "sdpa_merge")


def test_a_device_function_reaches_the_graph_in_both_forms():
    graph = kiln.Graph()
    x = graph.input("x", "f32", [8])
    y = graph.call("f", [x, graph.constant(2)], source="float f(float a, float b) { return a * b; }")
    graph.output("z", graph.call("g", [y], lto_ir=b"\x00\xff"), "f32")
    file = json.loads(graph.to_json())
    assert file["functions"]["f"]["source"].startswith("float f(")
    assert file["functions"]["g"] == {"lto_ir": "00ff"}
    assert [(op["function"], len(op["in"])) for op in file["ops"]] == [("f", 2), ("g", 1)]


def test_a_broken_rule_is_a_value_error_with_a_code():
    graph = kiln.Graph()
    x = graph.input("x", "bf16", [4, 8])
    with pytest.raises(ValueError, match="matmul") as caught:
        graph.matmul(x, x)
    assert caught.value.code == kiln.ErrorCode.INVALID_GRAPH
    with pytest.raises(kiln.InputError, match='kind: "median" is not one of sum, max, amax'):
        graph.reduce(x, "median")
    with pytest.raises(kiln.InputError, match="float64"):
        graph.input("wide", "float64", [4])
    with pytest.raises(TypeError):
        graph.input("half", "f32", [0.5])


def test_a_missing_file_is_named_even_if_its_name_is_not_utf8(tmp_path):
    with pytest.raises(kiln.InputError, match="absent"):
        kiln.Graph.from_file(tmp_path / "absent\udcff.json")
