"""Benchmark Statehouse beside MLflow, nginx, PyTorch and others, and write results.json, table.md and chart.png."""

import argparse
import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
import traceback
from datetime import UTC, datetime
from pathlib import Path

from support.services import CACHE

from . import chart, measure, report
from .bench import BACKENDS, Bench
from .sections import (
    big,
    collection,
    concurrent,
    conversions,
    distributed,
    far_store,
    forecast,
    gpt2,
    kernels,
    link,
    load,
    lookups,
    one_tensor,
    quality,
    ranking,
    storage,
    tensors,
    transfer,
)
from .workloads import Workloads

SECTIONS = {
    module.__name__.rpartition(".")[2]: module.run
    for module in (
        storage,
        transfer,
        lookups,
        gpt2,
        big,
        tensors,
        concurrent,
        ranking,
        one_tensor,
        collection,
        forecast,
        far_store,
        load,
        distributed,
        link,
        conversions,
        quality,
        kernels,
    )
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="*", choices=SECTIONS, default=list(SECTIONS), help="others keep their earlier results")
    add("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    add("--repeat", type=int, default=5, help="rounds of each timing (default: 5)")
    add("--workloads", type=Path, default=CACHE / "statehouse/workloads", help="missing files are built here")
    add("--out", type=Path, default=Path(__file__).parents[1] / "target/bench", help="default: target/bench")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    failed = []
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="statehouse-bench-")))
        # A copy, so that a rebuild cannot change the binary between two measurements.
        binary = Path(shutil.copy(os.environ["STATEHOUSE_BIN"], scratch / "statehouse"))
        os.environ["STATEHOUSE_BIN"] = str(binary)
        context = {"binary_sha256": hashlib.sha256(binary.read_bytes()).hexdigest(), "machine": measure.machine()}
        bench = Bench(stack, scratch, Workloads(options.workloads), options.backends, options.repeat)
        for name in options.sections:
            print(f"== {name}", flush=True)
            results.pop(name, None)
            bench.samples = {}
            started, clock = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
            try:
                SECTIONS[name](bench)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            else:
                seconds = round(time.monotonic() - clock)
                results[name] = context | {"started": started, "seconds": seconds, "samples": bench.samples}
            path.write_text(json.dumps(results, indent=1) + "\n")

    figures = report.Figures(results)
    table = report.table(figures)
    (options.out / "table.md").write_text(table)
    chart.draw(figures, options.out / "chart.png")
    print(f"\n{table}\nWritten to {options.out}")
    if failed:
        raise SystemExit(f"These sections failed: {', '.join(failed)}")


main()
