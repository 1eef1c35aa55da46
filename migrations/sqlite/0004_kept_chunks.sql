-- What an unfinished push has sent, for its token's next one. Each `packet` is a staged chunk of the holder.
CREATE TABLE kept_chunks (
    hash BLOB NOT NULL,
    holder_id INTEGER NOT NULL REFERENCES holders ON DELETE CASCADE,
    token_id INTEGER NOT NULL,
    packet BLOB NOT NULL,
    PRIMARY KEY (hash, holder_id)
) WITHOUT ROWID;
CREATE INDEX kept_chunks_holder ON kept_chunks (holder_id);
