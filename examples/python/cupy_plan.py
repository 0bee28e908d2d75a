"""Builds a graph, and runs it on CuPy arrays."""

import cupy
import numpy

import kiln

graph = kiln.Graph("layer")
product = graph.matmul(graph.input("x", "f16", ["m", 512]), graph.input("w", "f16", [512, 1024]))
graph.output("y", graph.relu(product), "f16")
plan = kiln.Session().plan(graph)

random = numpy.random.default_rng(0)
x = cupy.asarray(random.standard_normal((300, 512)).astype("float16"))
w = cupy.asarray(random.standard_normal((512, 1024)).astype("float16"))
y = cupy.empty((300, 1024), "float16")
workspace = cupy.empty(plan.workspace_bytes({"m": 300}), "uint8")

plan.execute([x, w, y], cupy.cuda.get_current_stream().ptr, workspace)
print(y.get()[0, :4])
