"""Which key in the environment is meant for a host. A host is a scheme, a name and a port."""

import os
import re
from typing import NamedTuple

from scaffolding.worker import placement
from scaffolding.workers.common.hosts import host_of

_GENERATORS, _OPENAIS = "SCAFFOLDING_API_KEY", "OPENAI_API_KEY"


class Key(NamedTuple):
    value: str | None
    advice: str  # what to tell the user if the server refuses access


def is_openai(url: str) -> bool:
    return bool(re.fullmatch(r"https://(?:[\w-]+\.)*api\.openai\.com:443", host_of(url)))  # It has regional hosts too.


class EnvironmentKeys:
    """The keys as they were when a worker was made, since a program may set others for its next worker."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys = {name: value for name, value in os.environ.items() if name.endswith("_API_KEY") and value.strip()}

    def choose(self) -> Key:
        """The key of a worker that is starting: its role's own, else OpenAI's for OpenAI, else the generator's."""
        (role, generator_hosts), host = placement.get(), host_of(self._url)
        is_generator = role == "generator"
        own = _GENERATORS if is_generator else f"SCAFFOLDING_{re.sub(r'[^A-Z0-9]', '_', role.upper())}_API_KEY"
        names = [] if is_generator else [own]
        if is_openai(self._url):
            names.append(_OPENAIS)
        if is_generator or host in (generator_hosts or ()):
            names.append(_GENERATORS)
        name = next((name for name in names if name in self._keys), None)
        if name is None:
            withheld = f"; {_GENERATORS} goes only to the generator's hosts" if _GENERATORS in self._keys else ""
            return Key(None, f"no key was sent: set {own}, or pass api_key{withheld}")
        if name == _GENERATORS and generator_hosts is not None:
            generator_hosts.add(host)
        other = "" if name == own or is_generator else f", or set {own}"
        return Key(self._keys[name], f"check the key in {name}{other}")
