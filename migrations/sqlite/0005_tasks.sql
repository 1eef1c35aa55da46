-- The queue: the tasks of the jobs that have not ended. A job starts with one, and that one's worker splits it.
CREATE TABLE tasks (
    job_id INTEGER NOT NULL REFERENCES cast_jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    -- Its run of the plan's works, once the job is split.
    first_work INTEGER,
    end_work INTEGER,
    -- 'queued', 'running' or 'done'. Only the worker of the newest attempt may report on it.
    status TEXT NOT NULL DEFAULT 'queued',
    attempts INTEGER NOT NULL DEFAULT 0,
    worker TEXT,
    -- While running, when the lease ends. While queued, when it may start.
    due_at INTEGER NOT NULL DEFAULT 0,
    progress REAL NOT NULL DEFAULT 0,
    -- Once it is done: its chunks, and what the job's last task must know of them.
    holder_id INTEGER REFERENCES holders,
    result TEXT,
    PRIMARY KEY (job_id, number)
);
CREATE INDEX tasks_holder ON tasks (holder_id) WHERE holder_id IS NOT NULL;

INSERT INTO tasks (job_id, number, attempts) SELECT id, 0, attempts FROM cast_jobs WHERE source_id IS NOT NULL;
UPDATE cast_jobs SET status = 'queued' WHERE source_id IS NOT NULL;
ALTER TABLE cast_jobs DROP COLUMN due_at;

-- The versions that a derivation reads, until its job ends.
CREATE TABLE job_sources (
    job_id INTEGER NOT NULL REFERENCES cast_jobs ON DELETE CASCADE,
    model TEXT NOT NULL,
    number INTEGER NOT NULL,
    PRIMARY KEY (job_id, model, number)
);
CREATE INDEX job_sources_version ON job_sources (model, number);
