"""Compiles C++ for the tests into a shared library, and keeps it until a source changes."""

import concurrent.futures
import fcntl
import hashlib
import os
import pathlib
import subprocess

ROOT = pathlib.Path(__file__).parents[3]
CC = ROOT / "cc"
PLANNER = tuple(sorted(CC.glob("cuda/planner/*.cc")))
LINEAR_PLANNER = tuple(sorted(CC.glob("cuda/linear/*.cc")))
_FOLDER = ROOT / "build" / "tests"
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


def _kept(path, make):
    """Has `make` write the file unless it exists. Other processes wait for it."""
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".part")
            make(unfinished)
            unfinished.rename(path)
    return path


def _object(source, includes):
    """Named by its preprocessed text, so most survive an edited header or another JAX."""
    search = [f"-I{folder}" for folder in (*includes, CC)]
    arguments = *_FLAGS, f"-fmacro-prefix-map={ROOT}=.", *search, "-x", "c++", source
    text = repr((_COMPILER, _FLAGS)) + _run(*arguments, "-E", "-P")
    path = _FOLDER / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.o"
    return _kept(path, lambda target: _run(*arguments, "-c", "-o", target))


def _link(sources, includes, library):
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda source: _object(source, includes), sources))
    # Symbolic binding keeps these functions apart from their namesakes in the extension.
    _run("-shared", "-Wl,-Bsymbolic", *objects, "-o", library)


def _run(*arguments):
    result = subprocess.run([_COMPILER, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{_COMPILER} failed:\n{result.stderr}")
    return result.stdout


def compiled(sources, includes=()):
    """The path of a library built from `sources`. `includes` are searched before `cc/`."""
    _FOLDER.mkdir(parents=True, exist_ok=True)
    library = _FOLDER / f"{_fingerprint(sources, includes)}.so"
    return _kept(library, lambda target: _link(sources, includes, target))
