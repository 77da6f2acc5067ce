"""Runs the llama.cpp and Ollama that `make servers` installs."""

import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support import missing
from tests.support.servers import INSTALLED, serving

ADDRESS = ("--host", "127.0.0.1", "--port", "{port}")


def _program(path):
    if not (INSTALLED / path).exists():
        missing(f"{path.partition('/')[0]} is not installed: run `make servers`")
    return INSTALLED / path


def llama_server(model):
    """The command that serves a GGUF file."""
    return _program("llama.cpp/bin/llama-server"), "--model", model, *ADDRESS, "--offline", "--no-webui", "--threads", 1


@contextmanager
def ollama_serving(folder):
    """Yield its `url`, and `create(name, modelfile)`. All of its files are in `folder`, which is deleted afterwards."""
    program = _program("ollama/bin/ollama")
    # Now and then it loses a slot for good when a client leaves a very fast stream, so it gets spare ones.
    command = "env", f"HOME={folder}", f"OLLAMA_MODELS={folder}/models", "OLLAMA_NO_CLOUD=1", "OLLAMA_NUM_PARALLEL=8"
    with serving(*command, "OLLAMA_HOST=127.0.0.1:{port}", program, "serve", health="/api/version") as server:

        def create(name, modelfile):
            (folder / "Modelfile").write_text(f"{modelfile}\nPARAMETER num_thread 1\n")
            arguments = f"OLLAMA_HOST=127.0.0.1:{server.port}", program, "create", name, "-f", folder / "Modelfile"
            subprocess.run([*command, *arguments], check=True, capture_output=True)

        yield SimpleNamespace(url=server.url, create=create)
    shutil.rmtree(folder)
