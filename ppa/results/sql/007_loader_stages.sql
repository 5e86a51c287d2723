-- The work that ppa does on whole batches, and all that the user's own DataLoader does.
CREATE TABLE _batch_stages (
    run_id TEXT,
    ordinal INTEGER,
    stage TEXT NOT NULL,
    kind TEXT NOT NULL,
    cpu_us DOUBLE NOT NULL,
    margin DOUBLE NOT NULL,
    PRIMARY KEY (run_id, ordinal)
);

CREATE TABLE _original_stages (
    run_id TEXT,
    ordinal INTEGER,
    stage TEXT NOT NULL,
    kind TEXT NOT NULL,
    cpu_us DOUBLE NOT NULL,
    margin DOUBLE NOT NULL,
    PRIMARY KEY (run_id, ordinal)
);

-- These hold the user's data, so no view shows them, and no export or import takes them.
CREATE TABLE _pictures (
    run_id TEXT,
    sample INTEGER,
    ordinal INTEGER,
    jpeg_base64 TEXT,
    text TEXT NOT NULL,
    PRIMARY KEY (run_id, sample, ordinal)
);

-- Where a pipeline packs, `sampled` counts groups of documents.
ALTER TABLE _runs ADD COLUMN sampled_documents BIGINT;
