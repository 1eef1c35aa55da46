"""GPT-2 on S3 through a proxy: with 50 ms added to each request and without, and what 32 readers fetch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from support.proxy import Proxy

from .. import measure, verify
from ..bench import Bench


def run(bench: Bench) -> None:
    if "postgres" not in bench.backends:
        return
    file = bench.workloads.gpt2()[0]
    for _ in range(min(bench.repeat, 3)):
        for name, delay in (("near", 0.0), ("far", 0.05)):
            with (
                bench.registry("postgres") as registry,
                contextlib.closing(Proxy(registry.deployment.store.port)) as proxy,
            ):
                proxy.delay = delay
                registry.restart({"AWS_ENDPOINT": proxy.url})
                bench.record("postgres", f"{name}_upload_s", registry.publish("gpt2", file))
                url = registry.download_url("gpt2", format="original")
                bench.record("postgres", f"{name}_download_s", measure.download(url))
                verify.same_bytes(url, file)
                before = proxy.down.carried
                with ThreadPoolExecutor(32) as pool:
                    list(pool.map(measure.curl, ["--output"] * 32, ["/dev/null"] * 32, [url] * 32))
                bench.record("postgres", "rollout_worst_fetches", (proxy.down.carried - before) / proxy.up.carried)
