"""What the server measures, for Prometheus. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
_SENTENCES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class Metrics:
    """One application's metrics, in a registry of its own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "raymt", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), "raymt", registry=registry)

        def histogram(name: str, meaning: str, edges: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "raymt", registry=registry, buckets=edges)

        self.requests = counter("requests", "Finished requests.", "route", "status")
        self.seconds = histogram("request_seconds", "Time to answer a request.", _SECONDS, "route")
        self.open_requests = gauge("open_requests", "Requests that are translated or waiting.")
        self.searched = counter("sentences", "Sentences that were searched.", "source", "target")
        self.encoded = counter("encoded_sentences", "Sentences that went through an encoder.")
        self.batches = histogram("batch_sentences", "Sentences in a batch.", _SENTENCES)
        self.module_loads = counter("module_loads", "Modules read into memory.", "module")
        self.module_bytes = gauge("module_bytes", "Size of the modules that are in memory.")
        self.swaps = counter("model_swaps", "New versions of the model that were taken up.")
        self.refused = counter("model_refusals", "New versions of the model that were refused.")
        self.model = Info("model", "The model that is served.", (), "raymt", registry=registry)
