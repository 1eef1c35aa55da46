-- A deleted version keeps its row and its chunks until a collection purges it.
ALTER TABLE versions ADD COLUMN deleted_at BIGINT;
ALTER TABLE versions ADD COLUMN locked BIGINT NOT NULL DEFAULT 0;
-- `weights.digest`, which is the first field of that name in a summary.
ALTER TABLE versions ADD COLUMN digest TEXT
    GENERATED ALWAYS AS (substr(summary, strpos(summary, '"digest":"') + 10, 64)) STORED;
CREATE INDEX versions_deleted ON versions (deleted_at) WHERE deleted_at IS NOT NULL;
CREATE INDEX versions_digest ON versions (digest);
CREATE INDEX versions_parent ON versions (parent);
CREATE INDEX tags_name ON tags (name);
CREATE VIEW live_versions AS SELECT * FROM versions WHERE deleted_at IS NULL;

-- What a derived version was made from, as `model@number`.
CREATE TABLE sources (
    version_id BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    source TEXT NOT NULL,
    PRIMARY KEY (version_id, source)
);
CREATE INDEX sources_source ON sources (source);
INSERT INTO sources (version_id, source)
SELECT DISTINCT id, json_array_elements_text(
    CAST(substring(summary FROM '"sources":(\["[A-Za-z0-9._/@",-]*"\]),"source_digests":') AS JSON))
FROM versions;

-- A full scan measures each version's `stored_bytes`, which deletions have left too low.
UPDATE instance SET scan_due = 1;

-- An event gets its position in the feed only after it has been committed.
CREATE TABLE events (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    position BIGINT,
    type TEXT NOT NULL,
    model TEXT COLLATE "C" NOT NULL,
    happened_at BIGINT NOT NULL,
    actor TEXT,
    data TEXT NOT NULL
);
CREATE INDEX events_position ON events (position);
CREATE INDEX events_model ON events (model, position);
ALTER TABLE instance ADD COLUMN last_event BIGINT NOT NULL DEFAULT 0;

CREATE TABLE webhooks (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription TEXT NOT NULL,
    secret TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- It has had every event up to this one.
    position BIGINT NOT NULL,
    -- Random, and new for each claim. Only the sender that has it may report.
    claim BIGINT,
    -- While claimed, when the lease ends. Otherwise when it may be tried; NULL once its receiver has said 410.
    due_at BIGINT,
    failures BIGINT NOT NULL DEFAULT 0,
    last_result TEXT
);
