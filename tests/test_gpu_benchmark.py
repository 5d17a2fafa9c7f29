import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT, child_environment


@pytest.mark.slow
def test_the_gpu_benchmark_measures_rollflow_on_the_cpu():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--measure", "Rollflow", "cpu", "0"]
    output = subprocess.check_output(command, text=True, env=child_environment())
    assert json.loads(output.splitlines()[-1])["steps_per_s"] > 0


@pytest.mark.learning
def test_the_gpu_benchmark_runs_whole_on_the_cpu_and_each_system_learns():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--cpu"]
    table = subprocess.check_output(command, text=True, env=child_environment())
    rows = [line.split("|") for line in table.splitlines()[4:]]
    assert len(rows) == 5
    assert all(row[4].strip() for row in rows), table
