-- Fixed samples on one core, timed in turn with a reference workload, for `ppa compare`.
CREATE TABLE _core_timings (
    run_id TEXT,
    visit INTEGER,
    kind TEXT,
    name TEXT,
    digest TEXT NOT NULL,
    cpu_us DOUBLE NOT NULL,
    wait_us DOUBLE NOT NULL,
    reference_us DOUBLE NOT NULL,
    reference TEXT NOT NULL,
    crowding DOUBLE NOT NULL,
    PRIMARY KEY (run_id, visit, kind, name, digest)
);

-- What ranks that step side by side cost each other.
ALTER TABLE _scale_trials ADD COLUMN contention DOUBLE;
ALTER TABLE _scale_trials ADD COLUMN spread DOUBLE;
