-- What an unfinished push has sent, for its token's next one. Each `packet` is a staged chunk of the holder.
CREATE TABLE kept_chunks (
    hash BYTEA NOT NULL,
    holder_id BIGINT NOT NULL REFERENCES holders ON DELETE CASCADE,
    token_id BIGINT NOT NULL,
    packet BYTEA NOT NULL,
    PRIMARY KEY (hash, holder_id)
);
CREATE INDEX kept_chunks_holder ON kept_chunks (holder_id);
