import itertools
import os
import time
import types

import pytest

from ppa.profiling.local_probes import probe_store


def test_the_probe_sees_past_the_burst_that_a_rate_limit_allows(tmp_path, monkeypatch):
    rate, burst, reads, ticks = 1e8, 2**26, [], itertools.count()

    def clock():
        return next(ticks) * 1e-6 + max(sum(reads) - burst, 0) / rate

    monkeypatch.setattr("ppa.profiling.local_probes.supports_direct_io", lambda path: True)
    monkeypatch.setattr(os, "O_DIRECT", 0, raising=False)
    monkeypatch.setattr(os, "preadv", lambda _, into, at: reads.append(len(into[0])) or reads[-1])
    monkeypatch.setattr(
        "ppa.profiling.local_probes.time",
        types.SimpleNamespace(process_time=time.process_time, perf_counter=clock),
    )
    found = [it for it in probe_store(tmp_path, 0.5, 2**25) if it.pattern == "sequential"]
    assert max(it.bytes_per_s for it in found) == pytest.approx(rate, rel=0.05)
