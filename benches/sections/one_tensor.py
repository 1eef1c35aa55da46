"""The time to the first byte of one tensor, among 50,000 and among 500,000."""

import safetensors.torch
from support.client import ok

from .. import measure
from ..bench import Bench


def run(bench: Bench) -> None:
    for backend in bench.backends:
        for count in (50_000, 500_000):
            with bench.registry(backend) as registry:
                registry.publish("many", bench.workloads.small_tensors(count))
                for index in range(1, count, count // (3 * bench.repeat)):
                    name = f"experts.{index}.weight"
                    registry.restart()
                    # So that the first request does not also pay for the connections.
                    ok(registry.server.get("/readyz"))
                    for state in ("cold", "warm"):
                        seconds = measure.first_byte(registry.download_url("many", include=name))
                        bench.record(backend, f"one_of_{count}_{state}_ms", 1000 * seconds)
                    found = safetensors.torch.load(ok(registry.server.download("many", include=name)).content)
                    measure.check({k: v.tolist() for k, v in found.items()} == {name: [index]}, "the tensor is wrong")
