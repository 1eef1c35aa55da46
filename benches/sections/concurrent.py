"""Peak memory under eight publishes at once: new models, then a child of each."""

from concurrent.futures import ThreadPoolExecutor

from .. import measure, verify
from ..bench import Bench


def run(bench: Bench) -> None:
    bases, children = bench.workloads.unrelated_pairs()
    for backend in bench.backends:
        with bench.registry(backend) as registry:
            urls = [registry.publish_url(f"team{index}") for index in range(8)]
            for wave, files in (("bases", bases), ("children", children)):
                measure.warm(*files)
                with ThreadPoolExecutor(8) as pool:
                    bench.record(backend, f"eight_{wave}_s", max(pool.map(measure.curl, ["-T"] * 8, files, urls)))
            bench.record(backend, "eight_peak_mib", measure.peak_mib(registry.pid))
            for index, file in enumerate(children):
                verify.same_bytes(registry.download_url(f"team{index}", 2, format="original"), file)
