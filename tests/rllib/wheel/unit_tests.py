"""Runs RLlib 1.13's tests of workers and callbacks, of which only some are meant to pass.

python -m tests.rllib.wheel.unit_tests
"""

import subprocess
import sys
import tempfile

from tests.rllib.wheel.download import PROGRAMS, download, environment

PYTEST = ["pytest", "-q", "--noconftest", "-c", "/dev/null", "-p", "no:cacheprovider"]
PYTEST += ["-p", "tests.rllib.wheel.local_ray"]
FILES = (
    "agents/tests/test_callbacks",
    "evaluation/tests/test_rollout_worker",
    "tests/test_multi_agent_env",
)

if __name__ == "__main__":
    download()
    for name in FILES:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                "-m",
                *PYTEST,
                "--tb=no",
                "-W",
                "ignore",
                PROGRAMS / f"{name}.py",
            ]
            subprocess.run(command, cwd=folder, env=environment(), check=False)
