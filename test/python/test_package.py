"""The package as pip installs it: its command, its stub and what importing it costs."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

from checkout import run_kiln

import kiln
from kiln import _native


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def test_importing_loads_neither_cuda_nor_pytorch():
    maps = python("-c", "import kiln; kiln.Session(); print(open('/proc/self/maps').read())").stdout
    assert "_native" in maps
    assert not [name for name in ("libcuda.", "libnvrtc", "libtorch") if name in maps]


def test_a_plan_that_the_command_warmed_is_a_hit(example, tmp_path):
    printed = run_kiln("warm", example, "--gpu", "h100", "--dim", "m=128", "--cache", tmp_path, "--json")
    session = kiln.Session(tmp_path, gpu="h100", compile=False)
    found = session.warm([kiln.Graph.from_file(example)], {"m": [128]})
    assert [plan.key for plan in found.plans] == [plan["key"] for plan in json.loads(printed)["plans"]]


def test_the_command_passes_on_its_exit_status(tmp_path):
    run = python("-m", "kiln", "warm", tmp_path / "absent.json")
    assert run.returncode == 2
    assert "absent.json" in run.stderr


def test_nvrtc_is_looked_for_in_nvidias_wheel(example, tmp_path):
    library = tmp_path / "nvidia" / "cu13" / "lib" / "libnvrtc.so.13"
    library.parent.mkdir(parents=True)
    library.write_text("not a library")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    arguments = ["warm", example, "--gpu", "h100", "--cache", tmp_path / "cache"]
    assert str(library) in python("-m", "kiln", *arguments, PYTHONPATH=path, KILN_NVRTC="").stderr


def public(names):
    return {name for name in names if not name.startswith("_")}


def parameters(function):
    arguments = function.args
    return [[each.arg for each in group] for group in (arguments.args, arguments.kwonlyargs)]


def test_the_stub_describes_the_module():
    stub = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text())
    classes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef)}
    assert public(classes) == {name for name, value in vars(_native).items() if isinstance(value, type)}
    for name in public(classes) & set(kiln.__all__):
        real = vars(getattr(kiln, name))
        methods = {node.name: node for node in classes[name].body if isinstance(node, ast.FunctionDef)}
        fields = {node.target.id for node in classes[name].body if isinstance(node, ast.AnnAssign)}
        assert public(methods) | fields == public(real), name
        for method, node in methods.items():
            if not isinstance(real[method], property):
                signature = real[method].__nb_signature__[0][0].replace("\\", "")
                assert parameters(ast.parse(f"{signature}: ...").body[0]) == parameters(node), method
