"""10,000 tensors against 100,000."""

from .. import measure, verify
from ..bench import Bench


def run(bench: Bench) -> None:
    for index in range(bench.repeat):
        for backend in bench.backends:
            for count in (10_000, 100_000):
                file = bench.workloads.many_tensors(count)
                with bench.registry(backend) as registry:
                    bench.record(backend, f"tensors_{count}_upload_s", registry.publish("many", file))
                    url = registry.download_url("many")
                    bench.record(backend, f"tensors_{count}_download_s", measure.download(url))
                    bench.record(backend, f"tensors_{count}_peak_mib", measure.peak_mib(registry.pid))
                    if index == 0:
                        verify.same_weights(url, verify.weights_of(file), bench.scratch / "download.safetensors")
