-- The public views of training jobs. They are made again after every migration.

CREATE OR REPLACE VIEW nodes AS FROM _nodes;
CREATE OR REPLACE VIEW alerts AS FROM _alerts;

-- A process introduces itself again when it first trains.
CREATE OR REPLACE VIEW ranks AS
SELECT * EXCLUDE (step) FROM _ranks
QUALIFY row_number() OVER (PARTITION BY run_id, node, pid ORDER BY step DESC) = 1;

CREATE OR REPLACE VIEW operators AS
SELECT run_id, node, rank, operator, calls, cpu_s, gpu_s
FROM _operators JOIN ranks USING (run_id, node, pid);

-- Workers do not know what their batches are for, so the mode is that of the step under way.
CREATE OR REPLACE VIEW loader_profile AS
SELECT run_id, node, rank, mode, stage, file, line, innermost, sum(stacks)::BIGINT AS stacks, sum(seconds) AS seconds
FROM (
    SELECT l.*, s.mode FROM _loader_stacks l ASOF JOIN _steps s
    ON l.run_id = s.run_id AND l.node = s.node AND l.pid = s.pid AND l.at_s >= s.started_s
) JOIN ranks USING (run_id, node, pid)
GROUP BY ALL;

-- A restarted rank is a new process, whose steps are numbered on from the last one's.
CREATE OR REPLACE VIEW _numbered AS
SELECT
    run_id, node, rank,
    step + earlier AS step,
    s.* EXCLUDE (run_id, node, pid, step, profiled),
    greatest(wall_s - coalesce(data_s, 0) - forward_s - backward_s - comm_s - optimizer_s, 0) AS other_s,
    -- A trace's steps, for which `profiled` is null, have had the profiler's own warm-up.
    profiled IS NULL OR NOT (profiled OR step = 0 OR train_step IS NOT DISTINCT FROM 0 OR pause IS NOT NULL) AS steady
FROM _steps s JOIN (
    SELECT
        run_id, node, pid, rank,
        (sum(steps) OVER (PARTITION BY run_id, rank ORDER BY began_s, pid) - steps)::BIGINT AS earlier
    FROM ranks JOIN (
        SELECT run_id, node, pid, count(*) AS steps, min(started_s) AS began_s FROM _steps GROUP BY ALL
    ) USING (run_id, node, pid)
) USING (run_id, node, pid);

CREATE OR REPLACE VIEW steps AS SELECT * EXCLUDE (phases, ends_us) FROM _numbered;

CREATE OR REPLACE VIEW phases AS
SELECT
    run_id, node, rank, step, mode,
    CASE letter
        WHEN 'd' THEN 'data' WHEN 'f' THEN 'forward' WHEN 'b' THEN 'backward'
        WHEN 'c' THEN 'comm' WHEN 'u' THEN 'optimizer' ELSE 'other'
    END AS phase,
    started_s + from_us / 1e6 AS started_s,
    started_s + to_us / 1e6 AS ended_s
FROM (
    SELECT
        run_id, node, rank, step, mode, started_s,
        unnest(string_split(phases, '')) AS letter,
        unnest(list_prepend(0, ends_us[:-2])) AS from_us,
        unnest(ends_us) AS to_us
    FROM _numbered
);

CREATE OR REPLACE MACRO _each(name, readings, unit) AS
list_transform(readings, lambda reading, n: (name || '.' || (n - 1), reading::DOUBLE, unit));

CREATE OR REPLACE VIEW _metrics AS
SELECT run_id, node, at_s, seconds, item[1] AS metric, item[2] AS value, item[3] AS unit
FROM (
    SELECT run_id, node, at_s, seconds, unnest(list_concat(
        [
            ('cpu', cpu, '%'), ('busiest_core', busiest_core, '%'), ('steal', steal, '%'),
            ('io_wait', io_wait, '%'), ('core_io_wait', core_io_wait, '%'),
            ('disk_read', disk_read, 'B/s'), ('disk_write', disk_write, 'B/s'),
            ('network_in', network_in, 'B/s'), ('network_out', network_out, 'B/s'),
            ('memory', memory, 'B'), ('mapped_files', mapped_files, 'B')
        ],
        _each('gpu', gpu, '%'), _each('gpu_memory', gpu_memory, 'B'),
        _each('gpu_memory_share', gpu_memory_share, '%')
    )) AS item
    FROM _readings
)
WHERE value IS NOT NULL;

CREATE OR REPLACE VIEW system_samples AS
SELECT run_id, node, started_at + to_microseconds((at_s * 1e6)::BIGINT) AS sampled_at, m.* EXCLUDE (run_id, node)
FROM (
    FROM _metrics
    UNION ALL
    SELECT run_id, node, at_s, seconds, item[1], item[2], item[3]
    FROM (SELECT run_id, node, at_s, seconds, unnest(_each('core', cores, '%')) AS item FROM _readings)
    WHERE item[2] IS NOT NULL
) m JOIN _runs USING (run_id);

-- Spans meet in the whole seconds that they share, which keeps the join linear.
CREATE OR REPLACE MACRO _seconds(from_s, to_s) AS range(floor(from_s)::BIGINT, floor(to_s)::BIGINT + 1);

CREATE OR REPLACE VIEW sample_phases AS
SELECT run_id, node, at_s, rank, step, phase, sum(shared_s) AS overlap_s, sum(shared_s / seconds) AS share
FROM (
    SELECT *, least(ended_s, at_s, tick + 1) - greatest(started_s, at_s - seconds, tick) AS shared_s
    FROM (SELECT *, unnest(_seconds(started_s, ended_s)) AS tick FROM phases)
    JOIN (SELECT run_id, node, at_s, seconds, unnest(_seconds(at_s - seconds, at_s)) AS tick FROM _readings)
    USING (run_id, node, tick)
)
WHERE shared_s > 0
GROUP BY ALL;

CREATE OR REPLACE VIEW step_system AS
SELECT run_id, node, rank, step, metric, sum(value * overlap_s) / sum(overlap_s) AS value
FROM sample_phases JOIN system_samples USING (run_id, node, at_s)
GROUP BY ALL;

CREATE OR REPLACE MACRO phases_during(run, from_s, to_s) AS TABLE
SELECT
    node, rank, phase,
    sum(least(ended_s, to_s) - greatest(started_s, from_s)) AS overlap_s,
    overlap_s / (to_s - from_s) AS share
FROM phases
WHERE run_id = run AND started_s < to_s AND ended_s > from_s
GROUP BY node, rank, phase;

CREATE OR REPLACE VIEW traces AS FROM _traces;
CREATE OR REPLACE VIEW trace_events AS FROM _events;
CREATE OR REPLACE VIEW kernels AS FROM _kernels;
CREATE OR REPLACE VIEW overheads AS FROM _overheads;
CREATE OR REPLACE VIEW replays AS FROM _replays;

CREATE OR REPLACE VIEW scale_rows AS FROM _scale_rows;
CREATE OR REPLACE VIEW scale_trials AS FROM _scale_trials;
CREATE OR REPLACE VIEW links AS FROM _links;

CREATE OR REPLACE VIEW calibrations AS FROM _calibrations;
CREATE OR REPLACE VIEW forecasts AS FROM _forecasts;
CREATE OR REPLACE VIEW forecast_operators AS FROM _forecast_operators;
CREATE OR REPLACE VIEW bursts AS
SELECT * EXCLUDE (graph) FROM _generated_models JOIN _bursts USING (run_id, number);
