import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import tree

from rollflow.policies import Policy, PPOPolicy
from rollflow.workers import RolloutWorker

ROOT = Path(__file__).parent.parent
FRAMEWORKS = ["torch", "tf2"]


class ZeroPolicy(Policy):
    def compute_actions(self, obs, state=None, explore=True):
        rows = len(tree.flatten(obs)[0])
        return np.zeros((rows, *self.action_space.shape), self.action_space.dtype), [], {}


def make_worker(env="CartPole-v1", policy=PPOPolicy, length=32, num_envs=2, **config):
    return RolloutWorker(
        env_creator=env,
        policy_spec=policy,
        rollout_fragment_length=length,
        num_envs=num_envs,
        policy_config={"seed": 0, **config},
    )


def assert_same(first, second):
    tree.assert_same_structure(first, second, check_types=False)
    for (path, a), b in zip(tree.flatten_with_path(first), tree.flatten(second), strict=True):
        np.testing.assert_array_equal(a, b, err_msg=str(path))


def flat(arrays, prefix=""):
    return np.concatenate([np.ravel(a) for n, a in sorted(arrays.items()) if n.startswith(prefix)])


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def child_environment(**changes):
    paths = [changes.pop("PYTHONPATH", None), ROOT]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(p) for p in paths if p), **changes}


def run_python(source, *arguments, cwd=None, **environment):
    """What the source prints, in a new process."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=child_environment(**environment),
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
