"""Prometheus metrics. No label holds a client's text, so the number of series is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from scaffolding.apps.server.admission import Admission
from scaffolding.tracing.trace import Usage

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)  # seconds
_USAGE = {
    "samples": "Generations that reached a worker.",
    "prompt_tokens": "Prompt tokens of all generations.",
    "cached_tokens": "Prompt tokens that were not computed again.",
    "completion_tokens": "Tokens generated, whether kept, pruned or cancelled.",
    "reward_tokens": "Tokens computed by the reward model.",
}


class Metrics:
    def __init__(self, admission: Admission) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("scaffolding_requests", "Requests ended.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "scaffolding_request_seconds", "Duration of requests.", ["route"], buckets=_BUCKETS, registry=registry
        )
        self._usage = {name: Counter(f"scaffolding_{name}", text, registry=registry) for name, text in _USAGE.items()}
        self._cut_off = Counter(
            "scaffolding_samples_cut_off",
            "Samples that reached a limit on tokens before they ended.",
            registry=registry,
        )
        requests = Gauge("scaffolding_requests_in_flight", "Requests admitted and not ended.", registry=registry)
        requests.set_function(lambda: admission.requests)
        samples = Gauge("scaffolding_samples_in_flight", "Samples that those requests count for.", registry=registry)
        samples.set_function(lambda: admission.samples)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_cut_off(self, samples: int) -> None:
        self._cut_off.inc(samples)

    def count_usage(self, usage: Usage) -> None:
        for name, counter in self._usage.items():
            counter.inc(getattr(usage, name))
