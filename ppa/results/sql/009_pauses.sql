-- The steps that follow a watch's pause, and why a rank made none.
ALTER TABLE _steps ADD COLUMN pause TEXT;
ALTER TABLE _ranks ADD COLUMN no_pause_reason TEXT;

-- `pid` is the training process's, also for what its workers did.
CREATE TABLE _loader_stacks (
    run_id TEXT,
    node TEXT,
    pid INTEGER,
    at_s DOUBLE,
    stage TEXT,
    file TEXT,
    line INTEGER,
    innermost TEXT,
    stacks INTEGER,
    seconds DOUBLE
);
