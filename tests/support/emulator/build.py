"""Compiles C++ for the tests into a shared library, and keeps it until a source changes."""

import concurrent.futures
import fcntl
import hashlib
import os
import pathlib
import subprocess
import tempfile

ROOT = pathlib.Path(__file__).parents[3]
CC = ROOT / "cc"
PLANNER = tuple(sorted(CC.glob("cuda/planner/*.cc")))
LINEAR_PLANNER = tuple(sorted(CC.glob("cuda/linear/*.cc")))
_COMPILER = os.environ.get("CXX", "c++")
_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing")
_FLAGS += ("-U_FORTIFY_SOURCE",)  # It forbids a jump to another coroutine's stack.


def _fingerprint(sources, includes):
    headers = [path for path in CC.rglob("*") if path.suffix in (".h", ".cuh")]
    headers = [path for path in headers if "cudnn" not in str(path.relative_to(CC))]
    for folder in map(pathlib.Path, includes):
        headers += [path for path in folder.rglob("*") if path.suffix in (".h", ".cuh")]
    digest = hashlib.sha256(repr((_COMPILER, _FLAGS)).encode())
    for path in (*sources, *sorted(headers)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(sources, includes, library):
    search = [f"-I{folder}" for folder in (*includes, CC)]
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:

        def compile_one(source):
            target = pathlib.Path(scratch, f"{source.parent.name}_{source.name}.o")
            _run(*_FLAGS, *search, "-x", "c++", "-c", source, "-o", target)
            return target

        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        linked = pathlib.Path(scratch, library.name)
        # Symbolic binding keeps these functions apart from their namesakes in the extension.
        _run("-shared", "-Wl,-Bsymbolic", *objects, "-o", linked)
        linked.rename(library)


def _run(*arguments):
    result = subprocess.run([_COMPILER, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{_COMPILER} failed:\n{result.stderr}")


def compiled(sources, includes=()):
    """The path of a library built from `sources`. `includes` are searched before `cc/`."""
    folder = ROOT / "build" / "tests"
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"{_fingerprint(sources, includes)}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _build(sources, includes, library)
    return library
