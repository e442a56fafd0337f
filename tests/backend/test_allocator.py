import os
import platform
import subprocess
import sys

import pytest

from sklearn_blr.backend import allocator

COUNT_FAULTS = """
import resource, runpy, sys

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        b"x" * int(sys.argv[2])
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

reusing_memory = runpy.run_path(sys.argv[1])["reusing_memory"]
before = faults()
with reusing_memory():
    within = faults()
print(before, within, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has this setting.")
def test_a_task_reuses_pages_and_then_restores_the_worker_s_setting():
    command = [sys.executable, "-c", COUNT_FAULTS, allocator.__file__, str(2**20)]
    as_dask_sets_it = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    before, within, after = map(int, subprocess.check_output(command, env=as_dask_sets_it).split())
    assert 10 * within < min(before, after)
