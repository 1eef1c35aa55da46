-- A deleted version keeps its row and its chunks until a collection purges it.
ALTER TABLE versions ADD COLUMN deleted_at INTEGER;
ALTER TABLE versions ADD COLUMN locked INTEGER NOT NULL DEFAULT 0;
-- `weights.digest`, which is the first field of that name in a summary.
ALTER TABLE versions ADD COLUMN digest TEXT
    GENERATED ALWAYS AS (substr(summary, instr(summary, '"digest":"') + 10, 64)) VIRTUAL;
CREATE INDEX versions_deleted ON versions (deleted_at) WHERE deleted_at IS NOT NULL;
CREATE INDEX versions_digest ON versions (digest);
CREATE INDEX versions_parent ON versions (parent);
CREATE INDEX tags_name ON tags (name);
CREATE VIEW live_versions AS SELECT * FROM versions WHERE deleted_at IS NULL;

-- What a derived version was made from, as `model@number`.
CREATE TABLE sources (
    version_id INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    source TEXT NOT NULL,
    PRIMARY KEY (version_id, source)
) WITHOUT ROWID;
CREATE INDEX sources_source ON sources (source);
INSERT INTO sources (version_id, source)
SELECT DISTINCT v.id, s.value FROM versions v, json_each(v.summary, '$.derived.sources') s;

-- A full scan measures each version's `stored_bytes`, which deletions have left too low.
UPDATE instance SET scan_due = 1;

-- An event gets its position in the feed only after it has been committed.
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    position INTEGER,
    type TEXT NOT NULL,
    model TEXT NOT NULL,
    happened_at INTEGER NOT NULL,
    actor TEXT,
    data TEXT NOT NULL
);
CREATE INDEX events_position ON events (position);
CREATE INDEX events_model ON events (model, position);
ALTER TABLE instance ADD COLUMN last_event INTEGER NOT NULL DEFAULT 0;

CREATE TABLE webhooks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    subscription TEXT NOT NULL,
    secret TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    -- It has had every event up to this one.
    position INTEGER NOT NULL,
    -- Random, and new for each claim. Only the sender that has it may report.
    claim INTEGER,
    -- While claimed, when the lease ends. Otherwise when it may be tried; NULL once its receiver has said 410.
    due_at INTEGER,
    failures INTEGER NOT NULL DEFAULT 0,
    last_result TEXT
);
