"""The examples and links of the README and the manual."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from checkout import EXAMPLES, ROOT, run_kiln

import kiln

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        (page.name, code)
        for page in PAGES
        for code in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    ]


def cases(language, needs_gpu=lambda _: False):
    return [
        pytest.param(code, id=page, marks=[pytest.mark.gpu] * needs_gpu(code))
        for page, code in blocks(language)
    ]


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


# What an example leaves to its reader.
CPP_NAMES = """#include <kiln/session.h>
#include <cstdint>
extern kiln::Graph graph;
extern kiln::Session session;
extern kiln::Plan plan;
extern kiln::Value t;
extern kiln::TensorView x_view, w_view, y_view;
extern kiln::Stream stream;
extern kiln::Workspace workspace;
extern void *x_ptr, *w_ptr, *y_ptr;
extern std::int64_t m;
extern const char* text;
"""
C_NAMES = """#include <kiln/kiln.h>
#include <stdio.h>
extern const char* graph_json;
extern void *x, *w, *y, *stream, *workspace;
extern int64_t m;
extern size_t workspace_bytes;
"""


@pytest.mark.parametrize(
    ("language", "compiler", "names"),
    [("cpp", ["c++", "-xc++", "-std=c++20"], CPP_NAMES), ("c", ["cc", "-xc", "-std=c11"], C_NAMES)],
    ids=["cpp", "c"],
)
def test_c_and_cpp_examples_compile(language, compiler, names):
    bodies = [re.sub("#include.*", "", code) for _, code in blocks(language)]
    assert bodies
    source = names + "".join(
        f"int example{i}(void) {{\n{body}return 0;\n}}\n" for i, body in enumerate(bodies)
    )
    folders = [f"-I{ROOT / layer / 'include'}" for layer in ("api", "jit")]
    subprocess.run(
        [*compiler, "-Werror", "-fsyntax-only", *folders, "-"], input=source, text=True, check=True
    )


@pytest.mark.parametrize("code", cases("json"))
def test_graph_files_are_served(code):
    """A part of a file takes the place of that part of an example."""
    if code.startswith('{"op"'):
        graph = json.loads((EXAMPLES / "graphs/fp8_block.json").read_text()) | {
            "ops": json.loads(f"[{code}]")
        }
    elif code.startswith('"'):
        graph = json.loads((EXAMPLES / "graphs/linear.json").read_text()) | json.loads(f"{{{code}}}")
    else:
        graph = json.loads(code)
    sizes = dict.fromkeys(graph.get("dims", ["m"]), 128)
    assert kiln.Session(gpu="h100").explain(kiln.Graph.from_json(json.dumps(graph)), sizes).plans


def needs_device(code):
    return bool(re.search(r"cupy|\.cuda\(\)", code))


def python_names(code, folder):
    """Meta tensors, which check arguments and shapes, unless the example needs a GPU."""
    from tensors import meta, torch

    import kiln.torch as ops

    graph = kiln.Graph("example")
    names = vars(ops) | {"kiln": kiln, "torch": torch, "graph": graph, "t": graph.input("t", "f32", [8])}
    names |= {name: meta(256, 256) for name in ("x", "w", "w_gate", "w_up", "w_down")}
    names |= {name: meta(1, 8, 2, 64) for name in "qkv"}
    names |= {"bias": meta(256), "text": "float soft_cap(float x, float cap) { return x; }"}
    names |= {"w8": meta(256, 256, dtype=torch.float8_e4m3fn), "w_scale": meta(2, 2, dtype=torch.float32)}
    names |= {"w4": meta(256, 128, dtype=torch.uint8), "w4_scale": meta(256, 8, dtype=torch.uint8)}
    if "grouped_linear" in code:
        names |= {"w_gate_up": meta(4, 512, 256), "w_down": meta(4, 256, 256)}
        names |= {"offsets": meta(5, dtype=torch.int32)}
    if "warm(model" in code:
        from small_models import make

        names["model"] = make("llama", num_hidden_layers=1).to("meta", torch.bfloat16)
    if "cupy" in code:
        cupy = pytest.importorskip("cupy")
        shapes = {"x_array": (300, 512), "w_array": (512, 1024), "y_array": (300, 1024)}
        names |= {name: cupy.ones(shape, "float16") for name, shape in shapes.items()}
        names |= {"cupy": cupy, "stream": cupy.cuda.get_current_stream()}
    if "from_pretrained" in code:
        transformers = pytest.importorskip("transformers")
        config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=256)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        names |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "name": str(folder)}
    return names


@pytest.mark.parametrize("code", cases("python", needs_device))
def test_python_examples_run(code, tmp_path):
    names = python_names(code, tmp_path)
    given = dict(names)
    exec(code, names)
    assert any(given.get(name) is not value for name, value in names.items())


def commands():
    for page, code in blocks("sh"):
        lines = [
            shlex.split(line, comments=True)[1:] for line in code.splitlines() if line.startswith("kiln ")
        ]
        needs_gpu = any(line[0] == "run" or "--tune" in line for line in lines)
        if lines:
            yield pytest.param(lines, id=page, marks=[pytest.mark.gpu] * needs_gpu)


@pytest.mark.parametrize("lines", list(commands()))
def test_commands_succeed(lines, tmp_path, graph):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    (tmp_path / "mlp.json").write_text(graph.to_json())
    (tmp_path / "run.jsonl").write_text(json.dumps(json.loads(graph.to_json())) + "\n")
    shutil.copy(EXAMPLES / "models/GPT-2.json", tmp_path / "config.json")

    def run(*words):
        return run_kiln(*words, "--cache", "cache", cwd=tmp_path)

    run("warm", "mlp.json", "--gpu", "h100")
    for words in lines:
        if "--remove" in words:
            words[-1] = json.loads(run("pin", "--json"))["pins"][0]["key"]
        elif words[0] in ("explain", "pin") and len(words) > 1:
            words += ["--gpu", "h100"]
        elif "--model" in words:  # a whole model takes a minute
            words += ["--dry-run"]
        run(*words)
