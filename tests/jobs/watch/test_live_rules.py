"""Alerts while a job runs."""

from ppa.jobs.watch.hooks.jsonl_writer import JsonlWriter
from ppa.jobs.watch.live_rules import LiveRules
from ppa.jobs.watch.rules.rule_set import RuleSet
from training_jobs import step_row


def test_live_rules_wait_out_their_patience_tell_once_and_see_a_slow_leak(tmp_path):
    live = LiveRules(tmp_path, {"node": "a", "cpus": 4, "gpus": []}, RuleSet.of(), patience_s=20)
    JsonlWriter(str(tmp_path), "_ranks").add({"pid": 1, "rank": 0, "gpus": []})
    steps, told, now_s = JsonlWriter(str(tmp_path), "_steps"), [], 0
    for number in range(4000):
        waits = 100 <= number < 102 or number >= 3000
        steps.add(
            row := step_row(1, number, now_s, data_s=0.9 * waits, forward_s=0.931 - 0.9 * waits)
        )
        now_s += row["wall_s"]
        live.add_reading(
            {"at_s": now_s, "seconds": 1, "memory": 1e9 + 1e5 * now_s, "mapped_files": 0}
        )
        told += [(it.rule, number) for it in live.alerts(now_s)] if number % 10 == 0 else []
    assert [rule for rule, _ in told] == ["memory_increase", "input_bound"]
    assert 3030 <= told[1][1] <= 3050
    job = live.timeline(now_s)
    assert max(len(job.steps), len(job.nodes[0].readings)) < 700
