"""Bytes on disk for fine-tunes and a training run, and what a chain of deltas costs to read."""

import statistics

from .. import measure, verify
from ..bench import Bench
from ..peers import zipnn


def run(bench: Bench) -> None:
    for name, dtype in (("smollm2", "bfloat16"), ("distilbert", "float32")):
        base, child = bench.workloads.pair(name)
        bench.record("zipnn", f"{name}_ratio", zipnn.compressed_size(child, dtype) / child.stat().st_size)
        for backend in bench.backends:
            with bench.registry(backend) as registry:
                registry.publish("base", base)
                before = registry.disk_bytes()
                registry.publish("child", child, parent="base@1")
                bench.record(backend, f"{name}_ratio", (registry.disk_bytes() - before) / child.stat().st_size)
                verify.same_bytes(registry.download_url("child", format="original"), child)

    files = bench.workloads.training_run()
    uploaded = sum(file.stat().st_size for file in files)
    bench.record("zipnn", "run_ratio", sum(zipnn.compressed_size(file, "float32") for file in files) / uploaded)
    for backend in bench.backends:
        with bench.registry(backend) as registry:
            for file in files:
                registry.publish("run", file)
            bench.record(backend, "run_ratio", registry.disk_bytes() / uploaded)
            urls = [registry.download_url("run", number + 1, format="original") for number in range(len(files))]
            for url, file in zip(urls, files, strict=True):
                verify.same_bytes(url, file)
            rounds = [[measure.download(url) for url in urls] for _ in range(bench.repeat)]
            first, *later = zip(*rounds, strict=True)
            # The slowest of the later checkpoints stands for the deepest delta, wherever the chain restarts.
            for quick, slow in zip(first, max(later, key=statistics.median), strict=True):
                bench.record(backend, "run_first_s", quick)
                bench.record(backend, "run_deepest_s", slow)
