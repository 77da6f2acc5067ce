"""What the tests on Ray share."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from scaffolding.apps.user_code import load

CODE = str(Path(__file__).with_name("replica_code.py"))
CPUS = 4  # The shared cluster declares this many CPUs, whatever the machine has.


def factory(name, *arguments):
    """Actors cannot import the tests, so they load the file."""
    spec = f"{CODE}:{name}"
    return (lambda: load(spec)(*arguments)) if arguments else partial(load, spec)


def pid_of(name):
    return int(re.search(r"\(pid (\d+) on ", name)[1])


def pids(worker):
    return {pid_of(member.name) for member in worker.members}


def marked(folder, what):
    return {int(file.stem) for file in folder.glob(f"*.{what}")}


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
