-- The cost model's fit. docs/reference/model.md explains it.

-- A source on the store's disk shares its figures, apart from the rate of opening files.
CREATE OR REPLACE VIEW disks AS
SELECT
    run_id,
    max(bytes_per_s) FILTER (medium = 'store' AND pattern = 'sequential') AS store_bytes_per_s,
    max(ops_per_s) FILTER (medium = 'store' AND pattern = 'random') AS store_iops,
    max(bytes_per_s) FILTER (medium = 'store' AND pattern = 'write') AS write_bytes_per_s,
    if(
        any_value(same_disk),
        store_bytes_per_s,
        max(bytes_per_s) FILTER (medium = 'source' AND pattern = 'sequential')
    ) AS source_bytes_per_s,
    max(ops_per_s) FILTER (medium = 'source' AND pattern = 'small_files') AS source_iops,
    max(1 / ops_per_s) FILTER (medium = 'store' AND small AND concurrency = 1) AS store_latency_s,
    max(1 / ops_per_s) FILTER (medium = 'source' AND small AND concurrency = 1) AS source_latency_s,
    avg(cpu_us) FILTER (small AND concurrency > 1) AS request_cpu_us,
    (
        sum(cpu_us * ops_per_s) FILTER (large)
        - least(request_cpu_us, min(cpu_us) FILTER (large)) * sum(ops_per_s) FILTER (large)
    ) / sum(bytes_per_s) FILTER (large) AS byte_cpu_us,
    max(cpu_us) FILTER (NOT at_url) AS read_cpu_us
FROM _runs JOIN (
    SELECT
        *,
        -- Every probe of a URL has cpu_us. Of a disk's, only the most crowded random one has.
        bool_or(cpu_us IS NOT NULL AND concurrency = 1) OVER (PARTITION BY run_id, medium) AS at_url,
        at_url AND pattern IN ('random', 'small_files') AS small,
        at_url AND pattern = 'sequential' AS large
    FROM _probes
) USING (run_id)
WHERE verified
GROUP BY run_id;

-- core_us is the core time that a sample takes up, idle time included. A cold trial may be idle
-- because of its disk. If it may have been, it gets its CPU time and the idle time of warm trials.
CREATE OR REPLACE VIEW _timings AS
WITH timed AS (
    SELECT
        t.*, offline_stages, ordinal, bytes_per_sample, read_share, decompress_us,
        if(cache = 'cold' AND shuffle = 'block', 'block', cache) AS state,
        least(workers, r.cpus) AS cores,
        cores * 1e6 / samples_per_s AS wall_us,
        samples_per_s * (
            bytes_per_sample * read_share / least(t.disk_limit, if(split = 'none', source_bytes_per_s, store_bytes_per_s))
            + rows_per_sample / least((options ->> 'iops')::DOUBLE, if(split = 'none', source_iops, store_iops))
        ) AS disk_load
    FROM _trials t JOIN _runs r USING (run_id) JOIN _splits USING (run_id, split, rewrites, codec)
    LEFT JOIN disks USING (run_id)
    WHERE NOT disturbed
), busy AS (
    SELECT
        *,
        cpu_us + coalesce(median(greatest(wall_us - cpu_us, 0)) FILTER (cache = 'warm') OVER (
            PARTITION BY run_id, offline_stages, rewrites, executor, cores
        ), 0) AS busy_us
    FROM timed
)
SELECT
    *,
    greatest(cpu_us, CASE
        WHEN cache != 'cold' OR (disk_load < 0.7 AND wall_us < 2 * busy_us) THEN wall_us
        ELSE least(wall_us, busy_us)
    END) AS core_us
FROM busy;

-- The repeats of each trial. A few say little about their own spread, so that is pooled with the run's
-- noise: the deviation that the median step from a trial to its next repeat implies.
CREATE OR REPLACE VIEW _repeats AS
WITH steps AS (
    SELECT run_id, abs(ln(core_us / lag(core_us) OVER repeats)) AS step FROM _timings
    WINDOW repeats AS (PARTITION BY run_id, split, rewrites, codec, executor, state, cores ORDER BY trial)
), noises AS (
    SELECT run_id, median(step) / 0.954 AS noise, least(count(step), 4) AS borrowed FROM steps GROUP BY ALL
), grouped AS (
    SELECT
        run_id, split, rewrites, codec, executor, state, cores, offline_stages, ordinal, decompress_us,
        count(*) AS trials, median(core_us) AS core_us, median(storage_us) AS storage_us,
        (count(*) - 1) * coalesce(var_samp(ln(core_us)), 0) AS squares
    FROM _timings
    GROUP BY ALL
)
SELECT
    * EXCLUDE (squares, borrowed),
    _margin(
        trials + borrowed, sqrt((squares + borrowed * noise ** 2) / (trials - 1 + borrowed))
    ) * sqrt((trials + borrowed) / trials) AS margin
FROM grouped JOIN noises USING (run_id);

-- Splits that leave the same stages online share a curve for each executor. It is that of one of them in
-- one cache state. Where reading cold is much of the work, it scales otherwise, and has a curve of its own.
CREATE OR REPLACE VIEW speedups AS
WITH curves AS (
    SELECT
        *,
        max(cores) OVER curve AS most_cores,
        count(*) OVER curve AS points,
        arg_min(core_us, cores) OVER curve / core_us AS efficiency,
        core_us / arg_max(core_us, cores) OVER curve AS stretch
    FROM _repeats
    WINDOW curve AS (PARTITION BY run_id, split, rewrites, codec, executor, state)
), plainest AS (
    FROM curves
    QUALIFY rank() OVER (
        PARTITION BY run_id, offline_stages, rewrites, executor
        ORDER BY most_cores DESC, decompress_us, points DESC, list_position(['warm', 'cold', 'block', 'memory'], state), ordinal
    ) = 1
), cold AS (
    SELECT run_id, offline_stages, rewrites, executor, cores, most_cores, median(stretch) AS stretch
    FROM curves WHERE state = 'cold' AND codec = 'none'
    GROUP BY ALL
)
SELECT
    run_id, offline_stages, rewrites, executor, cores, core_us, margin, storage_us, efficiency, p.stretch,
    coalesce(cold.stretch, p.stretch) AS cold_stretch
FROM plainest p LEFT JOIN cold USING (run_id, offline_stages, rewrites, executor, cores, most_cores);

CREATE OR REPLACE VIEW costs AS
WITH top AS (
    FROM speedups QUALIFY cores = max(cores) OVER (PARTITION BY run_id, offline_stages, rewrites, executor)
), at_top AS (
    FROM _repeats SEMI JOIN top USING (run_id, offline_stages, rewrites, executor, cores)
), reading AS (
    SELECT
        run_id, split, rewrites, codec, executor,
        any_value(storage_us) FILTER (state = 'warm') AS warm_read_us,
        any_value(storage_us) FILTER (state = 'block') AS block_read_us,
        coalesce(any_value(storage_us) FILTER (state = 'cold'), block_read_us) AS cold_read_us,
        any_value(core_us) FILTER (state = 'memory') AS memory_us
    FROM at_top
    GROUP BY ALL
), working AS (
    -- All but reading, from a split's plainest codec. Cold reads also slow the stages beside them.
    SELECT
        run_id, split, rewrites, executor,
        arg_min(core_us - storage_us, decompress_us) FILTER (state = 'warm') AS warm_work_us,
        arg_min(core_us - storage_us, decompress_us) FILTER (state = 'cold') AS cold_work_us,
        arg_min(margin, decompress_us) FILTER (state = 'warm') AS warm_margin,
        arg_min(margin, decompress_us) FILTER (state = 'cold') AS cold_margin
    FROM at_top
    GROUP BY ALL
), per_byte AS (
    -- For what was not timed. Files cost more to read than shards, so shards are preferred.
    SELECT
        run_id,
        median(us) FILTER (cache = 'warm') AS warm_us_per_byte,
        median(us) FILTER (cache = 'cold') AS cold_us_per_byte
    FROM (
        SELECT *, greatest(storage_us - decompress_us, 0) / bytes_per_sample / read_share AS us FROM _timings
        WHERE executor != 'dataloader' AND offline_stages >= 0
        QUALIFY rank() OVER (PARTITION BY run_id, cache ORDER BY split = 'none', decompress_us) = 1
    )
    GROUP BY ALL
), gil AS (
    SELECT run_id, offline_stages, rewrites, executor, avg(gil_us) AS gil_us FROM _timings GROUP BY ALL
), joined AS (
    SELECT
        s.*, top.cores, gil_us, noise,
        -- With no trial, the stages' own times stand in, and a copy into the batch.
        coalesce(warm_work_us, cold_work_us, top.core_us - top.storage_us, online_us + coalesce(warm_us_per_byte, 0) * (
            SELECT arg_max(bytes_out, ordinal) FROM _stages WHERE run_id = s.run_id
        )) AS work_us,
        coalesce(warm_margin, cold_margin, top.margin, 0.5) AS margin,
        cold_work_us, cold_margin,
        -- A codec's bytes cost as much to read as those of its split uncompressed.
        decompress_us + bytes_per_sample * coalesce(
            plain.warm_read_us / raw_bytes_per_sample, read_share * coalesce(warm_us_per_byte, cold_us_per_byte, 0)
        ) AS warm_guess_us,
        -- A cold read of a store costs no less than one of the probe's, however small the sample is.
        decompress_us + coalesce(bytes_per_sample * plain.cold_read_us / raw_bytes_per_sample, greatest(
            bytes_per_sample * read_share * coalesce(cold_us_per_byte, warm_us_per_byte, 0),
            if(split = 'none' OR by_torch, 0, rows_per_sample * read_cpu_us)
        )) AS cold_guess_us,
        decompress_us + bytes_per_sample * plain.block_read_us / raw_bytes_per_sample AS block_guess_us,
        reading.warm_read_us, reading.cold_read_us, reading.block_read_us, reading.memory_us
    FROM (
        SELECT *, executor = 'dataloader' AS by_torch
        FROM (SELECT *, unnest(string_split(executors, ',')) AS executor FROM _splits)
    ) s
    LEFT JOIN top USING (run_id, offline_stages, rewrites, executor)
    LEFT JOIN gil USING (run_id, offline_stages, rewrites, executor)
    LEFT JOIN reading USING (run_id, split, rewrites, codec, executor)
    LEFT JOIN working USING (run_id, split, rewrites, executor)
    LEFT JOIN per_byte USING (run_id)
    LEFT JOIN disks USING (run_id)
    LEFT JOIN (SELECT DISTINCT run_id, noise FROM _repeats) USING (run_id)
    LEFT JOIN (
        SELECT run_id, split, rewrites, executor = 'dataloader' AS by_torch, median(COLUMNS('_read_us'))
        FROM reading WHERE codec = 'none' GROUP BY ALL
    ) plain USING (run_id, split, rewrites, by_torch)
)
SELECT
    run_id, split, rewrites, codec, executor, ordinal, offline_stages, eligible, reason, rows_per_sample,
    bytes_per_sample, raw_bytes_per_sample, bytes_variation, cpu_variation,
    coalesce(bytes_residual, bytes_variation) AS bytes_residual,
    coalesce(cpu_residual, cpu_variation) AS cpu_residual,
    build_cpu_us, decompress_us, psnr_db, worst_error, read_share,
    greatest(work_us + coalesce(warm_read_us, warm_guess_us), 1) AS warm_us,
    greatest(
        coalesce(cold_work_us, work_us) + coalesce(cold_read_us, greatest(cold_guess_us, warm_read_us)), 1
    ) AS cold_us,
    work_us + coalesce(block_read_us, block_guess_us) AS block_us,
    memory_us, gil_us, cores AS timed_cores, margin, cold_margin, noise
FROM joined
-- An executor that was not timed counts only if none was, and then only the first.
QUALIFY cores IS NOT NULL
    OR (count(cores) OVER (PARTITION BY run_id, split, rewrites, codec) = 0 AND starts_with(executors, executor));

-- ppa.advice.cost_model for one split on one disk, wholly cold or wholly warm. A test keeps them equal.
CREATE OR REPLACE MACRO predict(
    run, cpus, disk_bytes_per_s, iops := NULL, cold := true, target := NULL
) AS TABLE
WITH points AS (
    SELECT * REPLACE (if(cold, cold_stretch, stretch) AS stretch) FROM speedups WHERE run_id = run
), curve AS (
    SELECT
        offline_stages, rewrites, executor,
        coalesce(max(cores) FILTER (cores <= cpus), min(cores)) AS below,
        coalesce(min(cores) FILTER (cores >= cpus), max(cores)) AS above,
        coalesce(arg_max(stretch, cores) FILTER (cores <= cpus), arg_min(stretch, cores)) AS at_below,
        coalesce(arg_min(stretch, cores) FILTER (cores >= cpus), 1) AS at_above,
        if(above = below, 0, ln(cpus / below) / ln(above / below)) AS way,
        at_below * pow(at_above / at_below, way) AS stretch,
        max(cores) < cpus AS beyond
    FROM points GROUP BY offline_stages, rewrites, executor
), copying AS (
    SELECT concurrency, bytes_per_s, bytes_per_s / lag(bytes_per_s) OVER rising AS gain,
        concurrency / lag(concurrency) OVER rising AS step, max(bytes_per_s) OVER () AS best
    FROM _probes WHERE run_id = run AND medium = 'memory'
    WINDOW rising AS (ORDER BY concurrency)
    ORDER BY concurrency DESC LIMIT 1
), memory AS (
    SELECT
        (
            SELECT best * pow(greatest(cpus / concurrency, 1), least(greatest(ln(gain) / ln(step), 0), 1))
            FROM copying WHERE gain IS NOT NULL
        ) AS copied_per_s,
        (SELECT arg_max(bytes_out, ordinal) FROM _stages WHERE run_id = run) AS written
), bounds AS (
    SELECT
        split, rewrites, codec, executor, eligible,
        cpus * 1e6 / (
            if(cold, cold_us, warm_us) + greatest(if(cold, cold_us, warm_us) - decompress_us, 0) * (coalesce(stretch, 1) - 1)
        ) AS cpu_bound,
        if(cold, disk_bytes_per_s / bytes_per_sample / read_share, NULL) AS bandwidth_bound,
        if(cold, iops / rows_per_sample, NULL)::DOUBLE AS iops_bound,
        copied_per_s / (raw_bytes_per_sample * read_share + written) AS memory_bound,
        -- The curve already holds whatever was serial at the core counts that were timed.
        if(beyond, greatest(
            least(1e6 / nullif(gil_us, 0), memory_bound, 'inf'::DOUBLE), timed_cores * 1e6 / if(cold, cold_us, warm_us)
        ), NULL) AS serial_bound
    FROM costs LEFT JOIN curve USING (offline_stages, rewrites, executor), memory
    WHERE run_id = run AND timed_cores IS NOT NULL
)
SELECT
    split, rewrites, codec, executor, eligible,
    least(cpu_bound, bandwidth_bound, iops_bound, serial_bound, target) AS samples_per_s,
    CASE samples_per_s
        WHEN target THEN 'target' WHEN cpu_bound THEN 'cpu' WHEN bandwidth_bound THEN 'bandwidth'
        WHEN iops_bound THEN 'iops' ELSE 'serial'
    END AS bottleneck,
    cpu_bound, bandwidth_bound, iops_bound, serial_bound
FROM bounds
ORDER BY samples_per_s DESC;
