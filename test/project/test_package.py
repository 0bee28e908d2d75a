"""What `cmake --install` gives, as an outside project meets it."""

import re
from pathlib import Path

import pytest
from project import BUILD, ROOT, attempt, run


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it is installed, as a package often is."""
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", BUILD, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved here")


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libkiln.so"))


def symbols(path, *options):
    listing = run("nm", "--defined-only", "--demangle", "--format=just-symbols", *options, path)
    return {symbol.replace("[abi:cxx11]", "") for symbol in listing.splitlines()}


def test_the_library_exports_the_public_interface_and_nothing_else(prefix, library):
    headers = "".join(path.read_text() for path in (prefix / "include/kiln").iterdir())
    functions = set(re.findall(r"^KILN_API [^(;]*?(\w+)\(", headers, re.MULTILINE))
    classes = set(re.findall(r"^(?:class|struct) KILN_API (\w+)", headers, re.MULTILINE))

    # A function or a class, then at most one method: a private class has no place here.
    form = re.compile(r"(?:[a-z ]+ for )?(?:kiln::)?(\w+)(?:::~?[\w=]+)?(?:\(.*)?")
    owners = set()
    for symbol in symbols(library, "--dynamic"):
        match = form.fullmatch(symbol)
        owners.add(match[1] if match else symbol)
    assert owners == functions | classes


def test_the_library_needs_only_the_c_and_cpp_runtimes(library):
    needed = set(re.findall(r"NEEDED\s+([\w+]+)", run("objdump", "--private-headers", library)))
    assert {"libc", "libstdc++"} <= needed <= {"libc", "libm", "libstdc++", "libgcc_s", "ld"}


def test_the_command_line_is_installed(prefix, tmp_path):
    assert (
        re.sub(r"\s", "", run(prefix / "bin/kiln", "list", "--json", "--cache", tmp_path)) == '{"plans":[]}'
    )


def build_against(prefix, source, tree):
    cache = (BUILD / "CMakeCache.txt").read_text()
    toolkit = Path(re.search(r"^KILN_CUDA_INCLUDE:PATH=(.*)", cache, re.MULTILINE)[1]).parent
    if not (toolkit / "include/crt").exists():
        pytest.skip("the example needs the CUDA runtime, and only NVRTC and the driver's headers are here")
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCUDAToolkit_ROOT={toolkit}"]
    warnings = "-Wall -Wextra -Werror"
    run("cmake", "-S", source, "-B", tree, *options, CFLAGS=warnings, CXXFLAGS=warnings)
    run("cmake", "--build", tree)


def test_the_cpp_example_builds_against_the_package_and_runs(prefix, tmp_path):
    build_against(prefix, ROOT / "examples/cpp", tmp_path)
    cache = str(tmp_path / "cache")

    first, second = (
        run(tmp_path / "linear", KILN_CACHE_DIR=cache, CUDA_VISIBLE_DEVICES="") for _ in range(2)
    )
    assert "warmed for an h100" in first
    assert re.search(r"Kernels compiled: [1-9]\. Plans found in the cache: 0\.", first)
    assert "Kernels compiled: 0. Plans found in the cache: 1." in second
    # With a GPU this runs the graph, and fails if the results are wrong.
    run(tmp_path / "linear", KILN_CACHE_DIR=cache)

    # A failure reaches the program as an exception that it can catch.
    refused = attempt(tmp_path / "linear", KILN_MODE="onw")
    assert refused.returncode == 1
    assert '"onw"' in refused.stderr


def test_the_c_example_builds_against_the_package_and_runs(prefix, tmp_path):
    build_against(prefix, ROOT / "examples/c", tmp_path)
    cache = str(tmp_path / "cache")
    assert "h100" in run(tmp_path / "linear", KILN_CACHE_DIR=cache, CUDA_VISIBLE_DEVICES="")
    run(tmp_path / "linear", KILN_CACHE_DIR=cache)
