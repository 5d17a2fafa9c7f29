"""Fetching RLlib 1.13's programs and the Gym of its time, and replacing the programs' imports."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / ".peers" / "rllib-1.13"
PROGRAMS = FOLDER / "programs"
"""A package with the wheel's `ray/rllib`, for its examples, tests and plans."""
# The last Gym that has four values from `step` and runs with NumPy 2.
GYM = "gym==0.23.1"
REPLACEMENTS = {
    r"\bray\.rllib\.(examples|evaluation\.tests)\b": r"programs.\1",
    r"\bray\.rllib\b": "rollflow.rllib",
    r"from ray import tune\b": "from rollflow.rllib import tune",
    r"from ray\.tune\.(logger|utils\.placement_groups) ": r"from rollflow.rllib.tune.\1 ",
    # Without these two imports, only the tests that use them fail, and not their whole files.
    r"from .* import (VideoMonitor|MultiAgentEnvWrapper)\n": "",
    r"from ray\.util\.iter(_metrics)? ": "from rollflow.dataflow ",
}


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def download():
    """Makes `FOLDER`, unless it is there."""
    if FOLDER.exists():
        return
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as draft:
        made = Path(draft, "made")
        _pip("install", "--no-deps", "--target", made, GYM, "gym-notices")
        old = "--python-version", "3.8", "--platform", "manylinux2014_x86_64"
        _pip("download", "--no-deps", "--only-binary", ":all:", *old, "-d", draft, "ray==1.13.0")
        with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as wheel:
            for name in wheel.namelist():
                if (inner := name.partition("/ray/rllib/")[2]).endswith(".py"):
                    source = wheel.read(name).decode()
                    for pattern, ours in REPLACEMENTS.items():
                        source = re.sub(pattern, ours, source)
                    (path := made / "programs" / inner).parent.mkdir(parents=True, exist_ok=True)
                    path.write_text("" if path.name == "__init__.py" else source)
        made.rename(FOLDER)


def environment():
    """Returns the environment of a process that runs one of the programs."""
    return os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{FOLDER}", "OMP_NUM_THREADS": "1"}
