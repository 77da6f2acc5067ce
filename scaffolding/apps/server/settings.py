"""What the operator decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from scaffolding.answers.kinds import Kind, resolve
from scaffolding.runtime.context import Controller
from scaffolding.types.sampling import Sampling

BODY_BYTES = 4 * 2**20
BODY_BYTES_WITH_IMAGES = 20 * 2**20  # a phone's photo alone is past the other


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str | None = None  # of the plain model; by default, the first worker's
    controllers: Mapping[str, Controller] = field(default_factory=dict)
    sampling: Sampling = field(default_factory=Sampling)  # for what a request leaves out
    kind: Kind = field(default_factory=lambda: resolve("math"))
    instruction: str | None = None
    api_key: str | None = field(default=None, repr=False)

    max_body_bytes: int | None = None  # by default, one of the two above
    max_images: int = 8  # in one request
    max_image_pixels: int = 32_000_000  # of each
    max_depth: int = 4  # controllers that repeat another, inside each other
    max_samples: int = 256  # in one request
    max_queue: int = 1024  # samples admitted beyond the workers' capacity
    budget_tokens: int = 2**20  # completion tokens in one request
    budget_seconds: float | None = None
    drain_seconds: float = 30.0

    keep_alive_seconds: float = 10.0  # of silence in a stream
    patience_seconds: float = 60.0  # for a client to send its body, or to take one write
