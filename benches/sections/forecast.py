"""A publish with the forecast and without. A header that is padded past 4 MiB gives none."""

from .. import measure
from ..bench import Bench


def run(bench: Bench) -> None:
    files = {"on": bench.workloads.pair("distilbert")[0], "off": bench.workloads.padded()}
    for _ in range(bench.repeat):
        for backend in bench.backends:
            for link, options in (("loopback", []), ("gigabit", ["--limit-rate", "125000000"])):
                for state, file in files.items():
                    with bench.registry(backend) as registry:
                        seconds = measure.upload(file, registry.publish_url("base"), *options)
                        bench.record(backend, f"forecast_{state}_{link}_s", seconds)
