import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

SCRIPTS = sorted(p for p in (ROOT / "examples").glob("*.py") if not p.name.startswith("test_"))
# Well beyond random play, which scores about 22 on CartPole and under 0.3 on the other two.
LEAST_RETURNS = {
    "custom_plan": 60,
    "custom_operator": 0.6,
    "custom_loss": 60,
    "custom_env": 0.9,
    "tune_sweep": 60,
    "combined_methods": 18,
    "two_algorithms": 60,
    "curriculum": 0.9,
    "distillation": 200,
    "fine_tuning": 60,
    "population_based_training": 60,  # That of the trial that began with a useless rate.
    "mappo": -70,  # Random play scores -77.
    "league": 0.4,  # Random play scores 0.
    "centralized_critic": 0.8,  # Random play scores 0.11.
}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_each_example_learns(script, tmp_path):
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"Mean return: (\S+)", done.stdout)[-1]) > LEAST_RETURNS[script.stem]
