"""Rules that find a job's faults: functions of a `JobTimeline`, with thresholds as keywords."""
