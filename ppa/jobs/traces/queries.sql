-- What is worked out from one trace's `events`. DuckDB spills what does not fit in its memory.

CREATE TABLE launches AS
SELECT correlation, arg_min(thread, at_us) AS thread, min(at_us) AS at_us, max(at_us + us) AS end_us
FROM events WHERE kind = 'call' AND correlation IS NOT NULL GROUP BY correlation;

-- What was launched before the trace began is no part of its steps.
CREATE TABLE work AS
SELECT *, launched_us IS NULL AND at_us < coalesce(first_us, '-inf') AS earlier
FROM (
    SELECT
        e.kind, e.name, e.stream, e.at_us, e.at_us + e.us AS end_us, l.thread,
        l.at_us AS launched_us, l.end_us AS returned_us,
        min(e.at_us) FILTER (l.at_us IS NOT NULL) OVER () AS first_us
    FROM events e LEFT JOIN launches l USING (correlation) WHERE e.stream IS NOT NULL
);

-- The stretches in which nothing changes, and the first of compute, communication and copies that
-- runs in each. Without a GPU, operators are the compute.
CREATE TABLE stretches AS
WITH spans AS (
    SELECT kind, at_us, end_us FROM work WHERE NOT earlier
    UNION ALL
    SELECT if(kind = 'gloo', 'comm', 'kernel'), at_us, at_us + us FROM events
    WHERE NOT EXISTS (FROM work) AND kind IN ('gloo', 'operator') AND NOT starts_with(name, 'c10d::')
),
edges AS (
    SELECT
        moment,
        sum(change * (kind IN ('kernel', 'memset'))::INT) AS computing,
        sum(change * (kind = 'comm')::INT) AS talking,
        sum(change * (kind = 'copy')::INT) AS copying
    FROM (SELECT kind, unnest([at_us, end_us]) AS moment, unnest([1, -1]) AS change FROM spans)
    GROUP BY moment
)
SELECT
    moment AS at_us,
    lead(moment) OVER so_far AS end_us,
    CASE
        WHEN sum(computing) OVER so_far > 0 THEN 'compute'
        WHEN sum(talking) OVER so_far > 0 THEN 'comm'
        WHEN sum(copying) OVER so_far > 0 THEN 'copy'
        ELSE 'idle'
    END AS state,
    sum(talking) OVER so_far > 0 AS talks
FROM edges WINDOW so_far AS (ORDER BY moment)
QUALIFY end_us IS NOT NULL;

-- Until the next kernel's launch returns, the host is late: with data, after it waited for the
-- device, or with its own work. The rest is the device's own delay.
CREATE VIEW idleness AS
WITH
loading AS (
    SELECT at_us, us, sum(us) OVER (ORDER BY at_us) - us AS before_us FROM events WHERE kind = 'data'
),
syncs AS (SELECT at_us, at_us + us AS end_us FROM events WHERE kind = 'call' AND name LIKE '%Synchronize'),
gaps AS (
    SELECT s.at_us, s.end_us, greatest(least(s.end_us, coalesce(w.returned_us, s.end_us)), s.at_us) AS late_us
    FROM stretches s JOIN (SELECT at_us, min(returned_us) AS returned_us FROM work GROUP BY at_us) w
        ON w.at_us = s.end_us
    WHERE state = 'idle'
),
parts AS (
    SELECT
        g.*, coalesce(y.end_us >= g.at_us, false) AS synced,
        coalesce(b.before_us + least(b.us, g.late_us - b.at_us), 0)
            - coalesce(a.before_us + least(a.us, g.at_us - a.at_us), 0) AS data_us
    FROM gaps g
    ASOF LEFT JOIN loading a ON g.at_us >= a.at_us
    ASOF LEFT JOIN loading b ON g.late_us >= b.at_us
    ASOF LEFT JOIN syncs y ON g.at_us >= y.at_us
)
SELECT
    sum(data_us) / 1000 AS idle_data_ms,
    sum((late_us - at_us - data_us) * synced::INT) / 1000 AS idle_sync_ms,
    sum((late_us - at_us - data_us) * (NOT synced)::INT) / 1000 AS idle_host_ms,
    sum(end_us - late_us) / 1000 AS idle_queued_ms
FROM parts;

CREATE VIEW totals AS
SELECT
    sum((end_us - at_us) * (state = 'compute')::INT) / 1000 AS compute_ms,
    sum((end_us - at_us) * (state = 'comm')::INT) / 1000 AS exposed_comm_ms,
    sum((end_us - at_us) * (state = 'compute' AND talks)::INT) / 1000 AS hidden_comm_ms,
    sum((end_us - at_us) * (state = 'copy')::INT) / 1000 AS exposed_copy_ms,
    sum((end_us - at_us) * (state = 'idle')::INT) / 1000 AS idle_ms,
    sum(end_us - at_us) / 1000 AS total_ms
FROM stretches;

CREATE VIEW delays AS
SELECT
    coalesce(approx_quantile(at_us - launched_us, 0.5) FILTER (launched_us > any_before_us), 0) AS launch_us,
    coalesce(avg(at_us - before_us) FILTER (returned_us < before_us AND at_us - before_us < 20), 0) AS gap_us
FROM (
    SELECT
        *,
        lag(end_us) OVER (PARTITION BY stream ORDER BY at_us) AS before_us,
        max(end_us) OVER (ORDER BY at_us ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS any_before_us
    FROM work
);

-- Without the profiler's own steps, batches or else updates mark them.
CREATE TABLE boundaries AS
WITH marks AS (
    SELECT
        kind, thread, if(kind = 'optimizer', at_us + us, at_us) AS at_us, at_us + us AS end_us,
        try_cast(split_part(name, '#', 2) AS BIGINT) AS number,
        list_position(['step', 'data', 'optimizer'], kind) AS choice
    FROM events WHERE choice IS NOT NULL
    QUALIFY kind = 'step' OR count(*) OVER (PARTITION BY kind, thread) > 1
)
SELECT kind, thread, at_us, end_us, coalesce(number, row_number() OVER (ORDER BY at_us)) AS number
FROM marks WHERE (kind, thread) = (SELECT (kind, thread) FROM marks ORDER BY choice, at_us LIMIT 1);

CREATE TABLE about AS
SELECT
    coalesce((SELECT any_value(thread) FROM boundaries), mode(thread) FILTER (kind = 'operator'), 'host') AS main,
    min(at_us) AS start_us,
    max(at_us + us) AS end_us,
    count(*) FILTER (kind = 'data') > 0 AS loads
FROM events;

-- Each host event that the graph needs, with a row for each piece of work that it launched. Of the
-- other threads, only those matter that launch work.
CREATE VIEW ordered AS
FROM (
    SELECT kind, name, thread, at_us, at_us + us AS end_us, 2 AS place, NULL AS work
    FROM events, about
    WHERE (kind IN ('operator', 'data', 'optimizer') OR (kind = 'call' AND name LIKE '%Synchronize'))
        AND (thread = main OR thread IN (SELECT thread FROM work))
    UNION ALL
    SELECT
        if(thread IS NULL, 'queued', 'call'), '', coalesce(thread, main),
        coalesce(launched_us, if(earlier, start_us, at_us)),
        coalesce(returned_us, if(earlier, start_us, at_us)),
        if(earlier, 0, 3), (kind, name, stream, at_us, work.end_us)
    FROM work, about
    UNION ALL
    SELECT 'queued', '', main, at_us, at_us, 3, ('comm', name, 'gloo ' || thread, at_us, at_us + us)
    FROM events, about WHERE kind = 'gloo'
    UNION ALL
    SELECT 'step', number::TEXT, thread, at_us, at_us, 1, NULL FROM boundaries
    UNION ALL
    SELECT 'step', '', any_value(thread), max(end_us), max(end_us), 1, NULL FROM boundaries
    HAVING any_value(kind) = 'step'
) AS t(kind, name, thread, at_us, end_us, place, work)
ORDER BY at_us, place, end_us DESC, thread, work[4];
