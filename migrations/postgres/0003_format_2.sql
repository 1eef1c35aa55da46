-- `revision` counts what this database has written to the bucket. `behind` is set when the bucket is found to be ahead.
ALTER TABLE instance ADD COLUMN revision BIGINT NOT NULL DEFAULT 0;
ALTER TABLE instance ADD COLUMN behind BIGINT NOT NULL DEFAULT 0;

-- Changes that the bucket lacks, each with the ticket of the newest. Those from before this table have -1.
CREATE TABLE unrecorded (
    model_id BIGINT NOT NULL REFERENCES models,
    topic TEXT COLLATE "C" NOT NULL,
    ticket BIGINT NOT NULL,
    PRIMARY KEY (model_id, topic)
);
INSERT INTO unrecorded (model_id, topic, ticket)
SELECT id, 'model', -1 FROM models
UNION SELECT model_id, 'version-' || number, -1 FROM versions
UNION SELECT model_id, 'log-' || number || '-0', -1 FROM versions v
    WHERE EXISTS (SELECT 1 FROM metric_records WHERE version_id = v.id)
UNION SELECT model_id, 'gate-' || alias, -1 FROM gates
UNION SELECT model_id, 'alias-' || name, -1 FROM alias_moves;

-- A record has its row before it is written, and until a newer one has been.
CREATE TABLE records (
    model_id BIGINT NOT NULL REFERENCES models,
    topic TEXT COLLATE "C" NOT NULL,
    revision BIGINT NOT NULL,
    PRIMARY KEY (model_id, topic, revision)
);

-- A log is recorded in pages, so that adding to it rewrites only its end.
ALTER TABLE metric_records ADD COLUMN page BIGINT NOT NULL DEFAULT 0;
CREATE INDEX metric_records_page ON metric_records (version_id, page);

-- Where a pack's index is: 'missing', 'beside' it, or 'inside' it.
ALTER TABLE packs ADD COLUMN indexed TEXT NOT NULL DEFAULT 'missing';
CREATE INDEX packs_unindexed ON packs (key) WHERE indexed = 'missing';

-- The entries of the packs' indexes, while a recovery chooses among them.
CREATE TABLE found_chunks (
    hash BYTEA NOT NULL,
    size BIGINT NOT NULL,
    pack TEXT NOT NULL,
    start BIGINT NOT NULL,
    stored_size BIGINT NOT NULL,
    base BYTEA,
    written_at BIGINT NOT NULL
);

-- Collection looks only at what may have become garbage since it last did, unless a full scan is due.
ALTER TABLE instance ADD COLUMN collector_id BIGINT;
ALTER TABLE instance ADD COLUMN scan_due BIGINT NOT NULL DEFAULT 0;
UPDATE instance SET scan_due = 1;
ALTER TABLE holders ADD COLUMN examined BIGINT NOT NULL DEFAULT 0;
DROP INDEX holders_lease;
CREATE INDEX holders_examined ON holders (examined, id);
ALTER TABLE packs ADD COLUMN examined BIGINT NOT NULL DEFAULT 0;
CREATE INDEX packs_examined ON packs (examined, key);
CREATE TABLE released_chunks (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    hash BYTEA NOT NULL
);
-- Chunks that only deltas still need, in the order in which they lie.
CREATE TABLE dead_bases (
    pack TEXT NOT NULL,
    start BIGINT NOT NULL,
    hash BYTEA NOT NULL,
    PRIMARY KEY (pack, start)
);
CREATE INDEX memos_created ON memos (created_at);
CREATE INDEX replays_created ON replays (created_at);

-- Drafts. A file's bytes are its holder's chunks, until it is published and the version's source has them.
CREATE TABLE drafts (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    model TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    published BIGINT NOT NULL DEFAULT 0,
    source_id BIGINT REFERENCES holders ON DELETE SET NULL,
    UNIQUE (model, key)
);
CREATE INDEX drafts_source ON drafts (source_id);

CREATE TABLE draft_files (
    draft_id BIGINT NOT NULL REFERENCES drafts ON DELETE CASCADE,
    name TEXT COLLATE "C" NOT NULL,
    size BIGINT NOT NULL,
    sha256 BYTEA NOT NULL,
    holder_id BIGINT REFERENCES holders,
    -- Their hashes, one after another.
    chunks BYTEA NOT NULL,
    PRIMARY KEY (draft_id, name)
);
CREATE INDEX draft_files_holder ON draft_files (holder_id);

-- A published upload keeps its version's source alive, in place of a copy.
ALTER TABLE uploads ADD COLUMN source_id BIGINT REFERENCES holders;
ALTER TABLE uploads ADD COLUMN sha256 BYTEA;
CREATE INDEX uploads_source ON uploads (source_id);
