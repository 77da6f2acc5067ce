"""Compiles the C kernels in csrc/ for this machine's processor, and caches the library in the user's cache folder."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

log = logging.getLogger("scaffolding")

_SOURCES = Path(__file__).with_name("csrc")
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
# -ffast-math is left out, since masks are infinities and a NaN must reach the logits to be reported.
_FLAGS = (_NATIVE, "-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-fopenmp")
_SECONDS = 120


class KernelsUnavailable(Exception):
    """The kernels cannot be used. The message is a clause that can follow "since"."""


def load_library() -> ctypes.CDLL:
    """Load the library, and build it if need be. Import torch first, since the library uses its OpenMP runtime."""
    if platform.system() != "Linux":
        raise KernelsUnavailable("the CPU kernels need Linux")
    try:
        compiler = _compiler()
        name, cache = f"{_key(compiler)}.so", _cache_folder()
        if cache and (cache / name).exists() and _is_private(cache / name):
            with suppress(OSError):  # a damaged file is built again
                return ctypes.CDLL(str(cache / name))
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = _build(compiler, Path(folder))
            library = ctypes.CDLL(str(built))
            if cache:
                built.replace(cache / name)  # atomic, so processes that race each leave a whole file
            return library
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise KernelsUnavailable(f"the CPU kernels could not be built and loaded ({error})") from error


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CC", "")):
        return named
    if found := shutil.which("gcc") or shutil.which("cc"):
        return [found]
    raise KernelsUnavailable("there is no C compiler (install gcc, or name one in CC)")


def _key(compiler: list[str]) -> str:
    """The cache key. The compiler's predefined macros give its version and the processor's instruction sets."""
    macros = sorted(_run([*compiler, *_FLAGS, "-E", "-dM", "-x", "c", os.devnull]).splitlines())
    sources = [file.read_bytes() for file in sorted(_SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(repr((compiler, _FLAGS, macros, platform.libc_ver(), sources)).encode()).hexdigest()[:32]


def _build(compiler: list[str], folder: Path) -> Path:
    log.info("Compiling the CPU kernels.")
    sources, built = sorted(_SOURCES.glob("*.c")), folder / "kernels.so"
    _run([*compiler, *_FLAGS, "-c", *map(str, sources)], folder)
    # The library is linked without OpenMP, so it can only use torch's. A second thread pool would compete for the
    # cores.
    _run([*compiler, "-shared", "-o", built.name, *(f"{source.stem}.o" for source in sources), "-lm"], folder)
    built.chmod(0o700)
    with built.open("rb") as file:
        os.fsync(file.fileno())  # loading a file that a power cut had truncated would crash the process
    return built


def _run(command: list[str], folder: Path | None = None) -> str:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS
    )
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise KernelsUnavailable(f"{command[0]} failed ({next((line for line in lines if 'error' in line), lines[0])})")
    return done.stdout


def _cache_folder() -> Path | None:
    """None if the folder is not writable, or if another user could put code there. Each process then compiles anew."""
    with suppress(OSError, RuntimeError):
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = ((base if base.is_absolute() else Path.home() / ".cache") / "scaffolding" / "kernels").resolve()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        usable = os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
        if usable and _is_private(folder) and all(map(_guards_its_entries, folder.parents)):
            return folder
    log.info("The CPU kernels are not cached: set XDG_CACHE_HOME to a folder that only you can write.")
    return None


def _is_private(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _guards_its_entries(folder: Path) -> bool:
    """Whether other users cannot replace the folder's entries. In a sticky folder such as /tmp, only owners can."""
    status = folder.stat()
    others = stat.S_IWOTH | (0 if status.st_gid == os.getegid() else stat.S_IWGRP)
    return status.st_uid in (0, os.geteuid()) and bool(status.st_mode & stat.S_ISVTX or not status.st_mode & others)
