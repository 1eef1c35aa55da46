"""The best of 10,000 versions by a metric. One version is published, and SQL copies its rows."""

import json

from .. import measure
from ..bench import Bench

VERSIONS = 10_000
COLUMNS = "model_id, status, created_at, fingerprint, source_id, weights_id, summary, logical_bytes, stored_bytes"
# 7919 and 10007 are primes, so the scores are distinct and in no order.
SEED = f"""
    WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {VERSIONS})
    INSERT INTO versions (number, {COLUMNS}) SELECT n, {COLUMNS} FROM versions, numbers;
    INSERT INTO metrics (version_id, name, value, was_set)
    SELECT id, name, number * 7919 % 10007, 1
    FROM versions, (SELECT 'score' AS name UNION SELECT 'top1' UNION SELECT 'top5') names;
    UPDATE models SET last_version = {VERSIONS};
"""


def run(bench: Bench) -> None:
    expected = sorted(range(1, VERSIONS + 1), key=lambda number: -(number * 7919 % 10007))[:100]
    page = bench.scratch / "page.json"
    for backend in bench.backends:
        with bench.registry(backend) as registry:
            registry.publish("run", bench.workloads.training_run()[0])
            registry.sql(SEED)
            url = f"{registry.server.url}/v1/models/run/versions?sort=-metric.score&limit=100"
            for _ in range(3 * bench.repeat):
                bench.record(backend, "rank_ms", 1000 * measure.curl("--output", page, url))
                got = [item["version"] for item in json.loads(page.read_text())["items"]]
                measure.check(got == expected, "the ranking is wrong")
