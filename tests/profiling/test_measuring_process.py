import contextlib
import os

from ppa.profiling.process import MeasuringProcess


def test_trials_run_in_another_process_without_torch_or_thread_pools(pipeline):
    with contextlib.closing(MeasuringProcess(pipeline)) as process:
        process.call(exec, "import ppa.profiling.trial")
        assert process.call(os.getpid) != os.getpid()
        assert process.call(os.getenv, "OMP_NUM_THREADS") == "1"
        assert not process.call(eval, "'torch' in __import__('sys').modules")
