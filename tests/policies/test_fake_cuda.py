"""Runs `fake_cuda_cases.py` in a process of its own, where PyTorch believes that it has CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, child_environment

HERE, TORCH = Path(__file__).parent, Path(torch.__file__).parent
PROGRAM = """
import ctypes, sys, pytest
ctypes.CDLL(sys.argv[1])
sys.exit(pytest.main(["--quiet", "--tb=short", "-p", "no:cacheprovider", sys.argv[2]]))
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="it is for a CPU build")
def test_every_stock_learner_traces_on_fake_cuda_tensors(tmp_path):
    library, libraries = tmp_path / "no_op_cuda.so", TORCH / "lib"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{TORCH / 'include'}", f"-L{libraries}"]
    linked = [f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    subprocess.run(["c++", *flags, HERE / "no_op_cuda.cpp", "-o", library, *linked], check=True)
    command = [sys.executable, "-c", PROGRAM, library, HERE / "fake_cuda_cases.py"]
    done = subprocess.run(command, cwd=ROOT, env=child_environment(), stdout=subprocess.PIPE)
    assert done.returncode == 0, done.stdout.decode()
