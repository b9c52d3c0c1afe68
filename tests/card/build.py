"""Compiles the card, and gives the environment in which a new process runs on it. It imports no torch."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
ROOT = SOURCES.parents[1]
SITE = Path(sysconfig.get_path("purelib"))
# A CUDA 13 build of torch installs these. Only Triton's folder has the headers that the runtime's include.
CUDA, NCCL, TRITON = SITE / "nvidia/cu13", SITE / "nvidia/nccl", SITE / "triton/backends/nvidia"
REPLACED = [CUDA / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")] + [
    NCCL / "lib/libnccl.so.2"
]
DRIVER = "libcuda.so.1"  # the card takes the driver's name, since some libraries open that themselves
VARIABLE = "SIMULATED_CARD"  # its folder, in the processes that run on it


def why_unavailable():
    """None if the card can be built and used here."""
    if not all(path.exists() for path in (*REPLACED, TRITON)):
        return "this torch is no CUDA 13 build for Linux"
    if missing := [name for name in ("g++", "nm") if not shutil.which(name)]:
        return f"{missing[0]} is not installed"
    return None


def environment():
    """The variables that put a process on the card, which is built first if its sources have changed."""
    folder = _built()

    def prepended(variable, *paths):
        return os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get(variable)])])

    return {
        VARIABLE: str(folder),
        "LD_PRELOAD": prepended("LD_PRELOAD", folder / DRIVER),
        "PYTHONPATH": prepended("PYTHONPATH", folder, ROOT),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned here must never reach a real card.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_SHAPE_PADDING": "0",  # which times matmuls of its own while it compiles
    }


def _built():
    sources = sorted(SOURCES.glob("*.cpp"))
    inputs = [
        path.read_bytes() for path in (*sources, SOURCES / "card.h", Path(__file__), CUDA / "include/cuda.h")
    ]
    folder = Path(sys.prefix, "simulated-card", hashlib.sha256(b"".join(inputs)).hexdigest()[:12])
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        _compile(sources, draft)
        _register_with_torch(draft)
        try:
            draft.rename(folder)
        except OSError:  # another process has built it meanwhile
            shutil.rmtree(draft)
    return folder


def _compile(sources, folder):
    # These are weak, so the linker takes a stand-in wherever there is one.
    lacking = folder / "lacking.c"
    lines = [
        f'__attribute__((weak)) int {name}() {{ return card_lacks("{name}"); }}' for name in _all_functions()
    ]
    lacking.write_text("\n".join(["int card_lacks(const char*);", *lines]))
    includes = [f"-isystem{package / 'include'}" for package in (CUDA, NCCL, TRITON)]
    linking = ["-shared", "-fPIC", f"-Wl,-soname,{DRIVER}", "-o", folder / DRIVER]
    subprocess.run(["g++", "-Wall", *includes, *linking, *sources, "-xc", lacking], check=True)
    (folder / "libcuda.so").symlink_to(DRIVER)


def _all_functions():
    """Of the libraries that the card replaces, and of the driver, which is known here only by its header."""
    symbols = subprocess.run(
        ["nm", "-D", "--defined-only", *REPLACED], check=True, capture_output=True, text=True
    )
    exported = re.findall(r" T ((?:__cuda|cuda|cublas|nccl)[A-Z]\w+)", symbols.stdout)
    declared = re.findall(r"\bcu[A-Z]\w+", (CUDA / "include/cuda.h").read_text())
    return sorted({*exported, *declared})


def _register_with_torch(folder):
    """As torch is imported, it calls the entry points of this group in every package on the path."""
    package = folder / "simulated_card-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: simulated-card\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[torch.backends]\ncard = tests.card.cudnn:stand_in\n")
