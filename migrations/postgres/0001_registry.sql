-- Times are milliseconds since the epoch. Names of models, aliases and metrics compare by their bytes.

-- One row. The object store holds the same id once the two are paired.
CREATE TABLE instance (
    singleton BIGINT PRIMARY KEY CHECK (singleton = 1),
    id TEXT NOT NULL,
    paired BIGINT NOT NULL DEFAULT 0,
    link_secret TEXT NOT NULL
);

-- Storage. A holder keeps chunks alive. It lives while its lease runs or a foreign key points to it.
CREATE TABLE holders (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    lease_until BIGINT NOT NULL
);
CREATE INDEX holders_lease ON holders (lease_until);

CREATE TABLE manifests (
    holder_id BIGINT PRIMARY KEY REFERENCES holders ON DELETE CASCADE,
    format BIGINT NOT NULL,
    body BYTEA NOT NULL
);

-- A pack is recorded before it is written, and belongs to its writer until its chunks are.
CREATE TABLE packs (
    key TEXT PRIMARY KEY,
    writer_id BIGINT REFERENCES holders ON DELETE SET NULL,
    size BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX packs_writer ON packs (writer_id) WHERE writer_id IS NOT NULL;

CREATE TABLE chunks (
    hash BYTEA PRIMARY KEY,
    size BIGINT NOT NULL,
    pack TEXT NOT NULL REFERENCES packs,
    start BIGINT NOT NULL,
    stored_size BIGINT NOT NULL,
    base BYTEA REFERENCES chunks,
    depth BIGINT NOT NULL,
    damaged BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX chunks_pack ON chunks (pack);
CREATE INDEX chunks_base ON chunks (base) WHERE base IS NOT NULL;
CREATE INDEX chunks_damaged ON chunks (hash) WHERE damaged = 1;

CREATE TABLE refs (
    holder_id BIGINT NOT NULL REFERENCES holders ON DELETE CASCADE,
    chunk BYTEA NOT NULL REFERENCES chunks,
    PRIMARY KEY (holder_id, chunk)
);
CREATE INDEX refs_chunk ON refs (chunk);

-- Packs without a row any more, until their objects are deleted.
CREATE TABLE trash (
    key TEXT PRIMARY KEY,
    size BIGINT NOT NULL,
    trashed_at BIGINT NOT NULL
);

-- The registry. A deleted model keeps its row, so that its version numbers are never reused.
CREATE TABLE models (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name TEXT COLLATE "C" NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    deleted BIGINT NOT NULL DEFAULT 0,
    last_version BIGINT NOT NULL DEFAULT 0,
    -- Orders requests to move aliases. Taking the next one locks the model.
    ticket BIGINT NOT NULL DEFAULT 0,
    settings TEXT NOT NULL DEFAULT '{}'
);

CREATE TABLE versions (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    model_id BIGINT NOT NULL REFERENCES models,
    number BIGINT NOT NULL,
    status TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Equal for a retry of the same publish.
    fingerprint BYTEA NOT NULL,
    -- What was uploaded, and what a plain download gives.
    source_id BIGINT NOT NULL REFERENCES holders,
    weights_id BIGINT NOT NULL REFERENCES holders,
    summary TEXT NOT NULL,
    step BIGINT,
    description TEXT,
    parent TEXT,
    logical_bytes BIGINT NOT NULL,
    stored_bytes BIGINT NOT NULL,
    UNIQUE (model_id, number)
);
CREATE INDEX versions_source ON versions (source_id);
CREATE INDEX versions_weights ON versions (weights_id);

CREATE TABLE tags (
    version_id BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT COLLATE "C" NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (version_id, name)
);

-- A version's value for each metric: one that was set, or else the last one logged. NULL is NaN.
CREATE TABLE metrics (
    version_id BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT COLLATE "C" NOT NULL,
    value DOUBLE PRECISION,
    was_set BIGINT NOT NULL,
    PRIMARY KEY (version_id, name)
);

CREATE TABLE metric_records (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    version_id BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT COLLATE "C" NOT NULL,
    step BIGINT,
    rank BIGINT NOT NULL,
    value DOUBLE PRECISION,
    count DOUBLE PRECISION NOT NULL,
    UNIQUE (version_id, name, step, rank)
);
CREATE INDEX metric_records_version ON metric_records (version_id, id);

CREATE TABLE aliases (
    model_id BIGINT NOT NULL REFERENCES models,
    name TEXT COLLATE "C" NOT NULL,
    version_id BIGINT NOT NULL REFERENCES versions,
    PRIMARY KEY (model_id, name)
);
CREATE INDEX aliases_version ON aliases (version_id);

CREATE TABLE alias_moves (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    model_id BIGINT NOT NULL REFERENCES models,
    name TEXT COLLATE "C" NOT NULL,
    ticket BIGINT NOT NULL,
    from_version BIGINT,
    to_version BIGINT,
    cause TEXT NOT NULL,
    actor TEXT NOT NULL,
    override_reason TEXT,
    moved_at BIGINT NOT NULL
);
CREATE INDEX alias_moves_alias ON alias_moves (model_id, name, id);

-- Aliases that a version takes when its cast succeeds.
CREATE TABLE pending_aliases (
    version_id BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT COLLATE "C" NOT NULL,
    ticket BIGINT NOT NULL,
    actor TEXT NOT NULL,
    override_reason TEXT,
    PRIMARY KEY (version_id, name)
);

CREATE TABLE gates (
    model_id BIGINT NOT NULL REFERENCES models,
    alias TEXT COLLATE "C" NOT NULL,
    rules TEXT NOT NULL,
    PRIMARY KEY (model_id, alias)
);

-- Casts.
CREATE TABLE casts (
    version_id BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    recipe BYTEA NOT NULL,
    holder_id BIGINT NOT NULL REFERENCES holders,
    PRIMARY KEY (version_id, recipe)
);
CREATE INDEX casts_holder ON casts (holder_id);

CREATE TABLE cast_jobs (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    version_id BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    -- Pins the source until the job ends.
    source_id BIGINT REFERENCES holders,
    purpose TEXT NOT NULL,
    recipe TEXT NOT NULL,
    status TEXT NOT NULL,
    -- Only the holder of the newest attempt may report on the job.
    attempts BIGINT NOT NULL DEFAULT 0,
    -- While running, when the lease ends. While queued, when the job may start.
    due_at BIGINT NOT NULL,
    progress DOUBLE PRECISION NOT NULL DEFAULT 0,
    worker TEXT,
    error TEXT,
    report TEXT,
    created_at BIGINT NOT NULL,
    finished_at BIGINT
);
CREATE INDEX cast_jobs_version ON cast_jobs (version_id);
CREATE INDEX cast_jobs_source ON cast_jobs (source_id) WHERE source_id IS NOT NULL;

CREATE TABLE cast_workers (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL,
    live_until BIGINT NOT NULL
);

-- Answers to requests that carried an Idempotency-Key.
CREATE TABLE replays (
    model_id BIGINT NOT NULL REFERENCES models,
    key TEXT NOT NULL,
    request BYTEA NOT NULL,
    answer TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (model_id, key)
);

-- Results that can be computed again: diffs and checksums.
CREATE TABLE memos (
    key BYTEA PRIMARY KEY,
    body BYTEA NOT NULL,
    created_at BIGINT NOT NULL
);

-- Resumable uploads. Their bytes are chunks, and they expire with their holder's lease.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    holder_id BIGINT NOT NULL UNIQUE REFERENCES holders ON DELETE CASCADE,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    metadata TEXT NOT NULL,
    size BIGINT NOT NULL,
    received BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE upload_parts (
    upload_id TEXT NOT NULL REFERENCES uploads ON DELETE CASCADE,
    start BIGINT NOT NULL,
    chunk BYTEA NOT NULL,
    PRIMARY KEY (upload_id, start)
);

-- Access.
CREATE TABLE tokens (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    hash BYTEA NOT NULL UNIQUE,
    name TEXT NOT NULL,
    scope TEXT NOT NULL,
    models TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT
);

CREATE TABLE audit (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    happened_at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    model TEXT COLLATE "C",
    detail TEXT NOT NULL
);
CREATE INDEX audit_model ON audit (model, id);
