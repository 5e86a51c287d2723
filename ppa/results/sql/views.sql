-- The public interface. It is made again after every migration.

CREATE OR REPLACE VIEW runs AS
SELECT *, cpus_limit IS NOT NULL OR disk_limit IS NOT NULL AS emulated FROM _runs;

CREATE OR REPLACE VIEW trials AS
SELECT *, cpus_limit IS NOT NULL OR disk_limit IS NOT NULL AS emulated FROM _trials;

CREATE OR REPLACE VIEW stages AS FROM _stages;
CREATE OR REPLACE VIEW batch_stages AS FROM _batch_stages;
CREATE OR REPLACE VIEW original_stages AS FROM _original_stages;
CREATE OR REPLACE VIEW splits AS FROM _splits;
CREATE OR REPLACE VIEW core_timings AS FROM _core_timings;
CREATE OR REPLACE VIEW probes AS FROM _probes;
CREATE OR REPLACE VIEW findings AS FROM _findings;

-- Half of a 90% interval for the mean of n logarithms, as in ppa.stats. DuckDB has no
-- quantiles of Student's t, so these are its 0.95 points, and an approximation beyond them.
CREATE OR REPLACE MACRO _margin(n, deviation) AS CASE
    WHEN n = 1 THEN {lone_margin}
    ELSE coalesce(
        [6.314, 2.92, 2.353, 2.132, 2.015, 1.943, 1.895, 1.86, 1.833, 1.812][n - 1], {z90} + 1.65 / (n - 1)
    ) * deviation / sqrt(n)
END;

CREATE OR REPLACE VIEW strategies AS
WITH summary AS (
    SELECT
        run_id, strategy_id, split, rewrites, codec, shard_bytes, shuffle, workers, executor, batch_size,
        cache, t.cpus_limit, t.disk_limit, emulated,
        count(*) AS trials,
        median(samples_per_s) AS samples_per_s,
        avg(ln(samples_per_s)) AS centre,
        _margin(count(*), stddev_samp(ln(samples_per_s))) AS margin,
        median(storage_per_s) AS storage_per_s,
        median(least(workers, cpus) * 1e6 / nullif(decode_us, 0)) AS decode_per_s,
        median(least(workers, cpus) * 1e6 / nullif(transform_us, 0)) AS transform_per_s,
        median(least(workers, cpus) * 1e6 / nullif(augment_us, 0)) AS augment_per_s,
        median(cpu_us) AS cpu_us,
        median(first_batch_s) AS first_batch_s,
        bool_and(cache_verified) AS cache_verified
    FROM trials t JOIN _runs USING (run_id)
    WHERE NOT disturbed
    GROUP BY ALL
)
SELECT
    summary.* EXCLUDE (centre, margin),
    least(samples_per_s, exp(centre - margin)) AS low,
    greatest(samples_per_s, exp(centre + margin)) AS high,
    bytes_per_sample,
    build_s
FROM summary LEFT JOIN _splits USING (run_id, split, rewrites, codec);
