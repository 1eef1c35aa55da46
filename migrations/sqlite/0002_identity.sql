-- The digest of a holder's manifest, by which it is cached and verified. The next start fills it in.
ALTER TABLE holders ADD COLUMN manifest BLOB;
-- Set when the manifest is found damaged, so that the next publish of its files repairs it.
ALTER TABLE holders ADD COLUMN damaged INTEGER NOT NULL DEFAULT 0;
CREATE INDEX holders_damaged ON holders (id) WHERE damaged = 1;
CREATE INDEX versions_fingerprint ON versions (model_id, fingerprint, number);

-- An answer is replayed only while its version exists.
ALTER TABLE replays ADD COLUMN version_id INTEGER REFERENCES versions ON DELETE CASCADE;
CREATE INDEX replays_version ON replays (version_id);
UPDATE replays SET version_id = (
    SELECT v.id FROM versions v
    WHERE v.model_id = replays.model_id
        AND v.number = json_extract(replays.answer, '$.version.version')
);
DELETE FROM replays WHERE version_id IS NULL AND answer LIKE '{"version":%';
