"""A collection with little garbage, among 200,000 chunks and among 2,000,000. SQL makes the rows of those."""

from support.client import ok

from .. import measure
from ..bench import Bench

CHUNKS_IN_PACK, CHUNKS_IN_VERSION = 16, 500
COLUMNS = "model_id, status, created_at, fingerprint, summary, logical_bytes, stored_bytes"
HASH = {"embedded": "CAST(printf('%032d', n) AS BLOB)", "postgres": "convert_to(lpad(n::text, 32, '0'), 'UTF8')"}


def _seed(backend: str, chunks: int) -> str:
    def up_to(count: int) -> str:
        return f"WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1})"

    versions = chunks // CHUNKS_IN_VERSION
    return f"""
        {up_to(versions)} INSERT INTO holders (id, lease_until) SELECT n + 1, 0 FROM numbers;
        {up_to(versions)} INSERT INTO versions (number, source_id, weights_id, {COLUMNS})
        SELECT n + 2, n + 1, n + 1, {COLUMNS} FROM versions, numbers;
        UPDATE models SET last_version = {versions + 1};
        {up_to(chunks // CHUNKS_IN_PACK)} INSERT INTO packs (key, size, indexed)
        SELECT 'seed' || n, {CHUNKS_IN_PACK}, 'inside' FROM numbers;
        {up_to(chunks)} INSERT INTO chunks (hash, size, pack, start, stored_size, depth)
        SELECT {HASH[backend]}, 1, 'seed' || (n / {CHUNKS_IN_PACK}), n % {CHUNKS_IN_PACK}, 1, 0 FROM numbers;
        {up_to(chunks)} INSERT INTO refs (holder_id, chunk)
        SELECT n / {CHUNKS_IN_VERSION} + 1, {HASH[backend]} FROM numbers;
        {"ANALYZE;" if backend == "postgres" else ""}
    """


def run(bench: Bench) -> None:
    kept, garbage = bench.workloads.training_run()[0], bench.workloads.small_tensors(20)
    for backend in bench.backends:
        for chunks in (200_000, 2_000_000):
            with bench.registry(backend) as registry:
                server = registry.server
                registry.publish("kept", kept)
                registry.sql(_seed(backend, chunks))
                # Unlike those of a publish, the new rows have yet to be examined.
                ok(server.post("/v1/gc", grace=0))
                if backend == "postgres":
                    # Autovacuum would within a minute. Until then, the planner takes every pack for unexamined.
                    registry.sql("VACUUM ANALYZE packs, holders")
                before = server.json("/v1/stats")["chunks"]
                for _ in range(3 * bench.repeat):
                    registry.publish("garbage", garbage)
                    ok(server.delete("/v1/models/garbage"), 204)
                    seconds = measure.download(f"{server.url}/v1/gc?grace=0", "--request", "POST")
                    bench.record(backend, f"collection_{chunks}_ms", 1000 * seconds)
                after = server.json("/v1/stats")["chunks"]
                measure.check(after == before > chunks, "the collection took too much or too little")
