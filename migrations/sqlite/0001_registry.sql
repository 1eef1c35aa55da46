-- Times are milliseconds since the epoch. Names of models, aliases and metrics compare by their bytes.

-- One row. The object store holds the same id once the two are paired.
CREATE TABLE instance (
    singleton INTEGER PRIMARY KEY CHECK (singleton = 1),
    id TEXT NOT NULL,
    paired INTEGER NOT NULL DEFAULT 0,
    link_secret TEXT NOT NULL
);

-- Storage. A holder keeps chunks alive. It lives while its lease runs or a foreign key points to it.
CREATE TABLE holders (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    lease_until INTEGER NOT NULL
);
CREATE INDEX holders_lease ON holders (lease_until);

CREATE TABLE manifests (
    holder_id INTEGER PRIMARY KEY REFERENCES holders ON DELETE CASCADE,
    format INTEGER NOT NULL,
    body BLOB NOT NULL
);

-- A pack is recorded before it is written, and belongs to its writer until its chunks are.
CREATE TABLE packs (
    key TEXT PRIMARY KEY,
    writer_id INTEGER REFERENCES holders ON DELETE SET NULL,
    size INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX packs_writer ON packs (writer_id) WHERE writer_id IS NOT NULL;

CREATE TABLE chunks (
    hash BLOB PRIMARY KEY,
    size INTEGER NOT NULL,
    pack TEXT NOT NULL REFERENCES packs,
    start INTEGER NOT NULL,
    stored_size INTEGER NOT NULL,
    base BLOB REFERENCES chunks,
    depth INTEGER NOT NULL,
    damaged INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX chunks_pack ON chunks (pack);
CREATE INDEX chunks_base ON chunks (base) WHERE base IS NOT NULL;
CREATE INDEX chunks_damaged ON chunks (hash) WHERE damaged = 1;

CREATE TABLE refs (
    holder_id INTEGER NOT NULL REFERENCES holders ON DELETE CASCADE,
    chunk BLOB NOT NULL REFERENCES chunks,
    PRIMARY KEY (holder_id, chunk)
) WITHOUT ROWID;
CREATE INDEX refs_chunk ON refs (chunk);

-- Packs without a row any more, until their objects are deleted.
CREATE TABLE trash (
    key TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    trashed_at INTEGER NOT NULL
) WITHOUT ROWID;

-- The registry. A deleted model keeps its row, so that its version numbers are never reused.
CREATE TABLE models (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    created_at INTEGER NOT NULL,
    deleted INTEGER NOT NULL DEFAULT 0,
    last_version INTEGER NOT NULL DEFAULT 0,
    -- Orders requests to move aliases. Taking the next one locks the model.
    ticket INTEGER NOT NULL DEFAULT 0,
    settings TEXT NOT NULL DEFAULT '{}'
);

CREATE TABLE versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    model_id INTEGER NOT NULL REFERENCES models,
    number INTEGER NOT NULL,
    status TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    -- Equal for a retry of the same publish.
    fingerprint BLOB NOT NULL,
    -- What was uploaded, and what a plain download gives.
    source_id INTEGER NOT NULL REFERENCES holders,
    weights_id INTEGER NOT NULL REFERENCES holders,
    summary TEXT NOT NULL,
    step INTEGER,
    description TEXT,
    parent TEXT,
    logical_bytes INTEGER NOT NULL,
    stored_bytes INTEGER NOT NULL,
    UNIQUE (model_id, number)
);
CREATE INDEX versions_source ON versions (source_id);
CREATE INDEX versions_weights ON versions (weights_id);

CREATE TABLE tags (
    version_id INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (version_id, name)
) WITHOUT ROWID;

-- A version's value for each metric: one that was set, or else the last one logged. NULL is NaN.
CREATE TABLE metrics (
    version_id INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT NOT NULL,
    value REAL,
    was_set INTEGER NOT NULL,
    PRIMARY KEY (version_id, name)
) WITHOUT ROWID;

CREATE TABLE metric_records (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    version_id INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT NOT NULL,
    step INTEGER,
    rank INTEGER NOT NULL,
    value REAL,
    count REAL NOT NULL,
    UNIQUE (version_id, name, step, rank)
);
CREATE INDEX metric_records_version ON metric_records (version_id, id);

CREATE TABLE aliases (
    model_id INTEGER NOT NULL REFERENCES models,
    name TEXT NOT NULL,
    version_id INTEGER NOT NULL REFERENCES versions,
    PRIMARY KEY (model_id, name)
) WITHOUT ROWID;
CREATE INDEX aliases_version ON aliases (version_id);

CREATE TABLE alias_moves (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    model_id INTEGER NOT NULL REFERENCES models,
    name TEXT NOT NULL,
    ticket INTEGER NOT NULL,
    from_version INTEGER,
    to_version INTEGER,
    cause TEXT NOT NULL,
    actor TEXT NOT NULL,
    override_reason TEXT,
    moved_at INTEGER NOT NULL
);
CREATE INDEX alias_moves_alias ON alias_moves (model_id, name, id);

-- Aliases that a version takes when its cast succeeds.
CREATE TABLE pending_aliases (
    version_id INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    name TEXT NOT NULL,
    ticket INTEGER NOT NULL,
    actor TEXT NOT NULL,
    override_reason TEXT,
    PRIMARY KEY (version_id, name)
) WITHOUT ROWID;

CREATE TABLE gates (
    model_id INTEGER NOT NULL REFERENCES models,
    alias TEXT NOT NULL,
    rules TEXT NOT NULL,
    PRIMARY KEY (model_id, alias)
) WITHOUT ROWID;

-- Casts.
CREATE TABLE casts (
    version_id INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    recipe BLOB NOT NULL,
    holder_id INTEGER NOT NULL REFERENCES holders,
    PRIMARY KEY (version_id, recipe)
) WITHOUT ROWID;
CREATE INDEX casts_holder ON casts (holder_id);

CREATE TABLE cast_jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    version_id INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    -- Pins the source until the job ends.
    source_id INTEGER REFERENCES holders,
    purpose TEXT NOT NULL,
    recipe TEXT NOT NULL,
    status TEXT NOT NULL,
    -- Only the holder of the newest attempt may report on the job.
    attempts INTEGER NOT NULL DEFAULT 0,
    -- While running, when the lease ends. While queued, when the job may start.
    due_at INTEGER NOT NULL,
    progress REAL NOT NULL DEFAULT 0,
    worker TEXT,
    error TEXT,
    report TEXT,
    created_at INTEGER NOT NULL,
    finished_at INTEGER
);
CREATE INDEX cast_jobs_version ON cast_jobs (version_id);
CREATE INDEX cast_jobs_source ON cast_jobs (source_id) WHERE source_id IS NOT NULL;

CREATE TABLE cast_workers (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL,
    live_until INTEGER NOT NULL
);

-- Answers to requests that carried an Idempotency-Key.
CREATE TABLE replays (
    model_id INTEGER NOT NULL REFERENCES models,
    key TEXT NOT NULL,
    request BLOB NOT NULL,
    answer TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    PRIMARY KEY (model_id, key)
);

-- Results that can be computed again: diffs and checksums.
CREATE TABLE memos (
    key BLOB PRIMARY KEY,
    body BLOB NOT NULL,
    created_at INTEGER NOT NULL
);

-- Resumable uploads. Their bytes are chunks, and they expire with their holder's lease.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    holder_id INTEGER NOT NULL UNIQUE REFERENCES holders ON DELETE CASCADE,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    metadata TEXT NOT NULL,
    size INTEGER NOT NULL,
    received INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE upload_parts (
    upload_id TEXT NOT NULL REFERENCES uploads ON DELETE CASCADE,
    start INTEGER NOT NULL,
    chunk BLOB NOT NULL,
    PRIMARY KEY (upload_id, start)
) WITHOUT ROWID;

-- Access.
CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    hash BLOB NOT NULL UNIQUE,
    name TEXT NOT NULL,
    scope TEXT NOT NULL,
    models TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER,
    revoked_at INTEGER
);

CREATE TABLE audit (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    happened_at INTEGER NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    model TEXT,
    detail TEXT NOT NULL
);
CREATE INDEX audit_model ON audit (model, id);
