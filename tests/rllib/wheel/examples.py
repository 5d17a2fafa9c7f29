"""Runs RLlib 1.13's example programs for one iteration each, on PyTorch, and counts those that run.

python -m tests.rllib.wheel.examples [NAME ...]
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from rollflow.algorithms import PPOTrainer
from tests.rllib.wheel.download import PROGRAMS, download, environment

LEFT_OUT = {
    "needs a simulator": """
        dmlab_watermaze multi_agent_independent_learning multi_agent_parameter_sharing
        recommender_system_with_recsim_and_slateq self_play_league_based_with_open_spiel
        self_play_with_open_spiel sumo_env_local unity3d_env_local vizdoom_with_attention_net
    """,
    "needs an algorithm": "re3_exploration rnnsac_stateless_cartpole",
    "needs a GPU, a download or Stable Baselines 2": """
        fractional_gpus mobilenet_v2_with_lstm sb2rllib_sb_example
    """,
    "is for TensorFlow alone": """
        custom_keras_model custom_metrics_and_callbacks_legacy custom_tf_policy eager_execution
        parametric_actions_cartpole_embeddings_learnt_by_model
    """,
    "does not run on RLlib either": "attention_net_supervised custom_loss offline_rl partial_gpus",
}
_ONE_EACH = "stop-iters", "train-iterations", "num-iters", "pre-training-iters"
_DATA = {"custom_input_api": "Pendulum-v1", "custom_model_loss_and_metrics": "CartPole-v1"}


def flags_of(name, folder, iterations):
    """Returns those of an example's own flags that choose PyTorch, the length and any data."""
    declared = set(re.findall(r'"--([\w-]+)"', (PROGRAMS / "examples" / f"{name}.py").read_text()))
    flags = ["--framework=torch"] * ("framework" in declared) + ["--torch"] * ("torch" in declared)
    flags += [f"--{flag}={iterations}" for flag in _ONE_EACH if flag in declared and iterations]
    if name in _DATA:  # The wheel lacks the files that they read.
        config = {"env": _DATA[name], "output": f"{folder}/data", "compile": False}
        with PPOTrainer(config) as trainer:
            trainer.workers.local_worker().sample()
        flags.append(f"--input-files={folder}/data")
    return flags


def run(name, *flags, iterations=1, timeout=600):
    """Runs an example, and returns the finished process."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.rllib.wheel.run_one", str(iterations)]
        command += [
            PROGRAMS / "examples" / f"{name}.py",
            *flags_of(name, folder, iterations),
            *flags,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=folder, env=environment(), timeout=timeout, **pipes)


def cause_of_failure(name):
    """Returns the first error that an example printed, or None if it ran."""
    try:
        if not (process := run(name)).returncode:
            return None
    except subprocess.TimeoutExpired:
        return "It did not end."
    errors = re.findall(r"^[\w.]+(?:Error|Exception)(?:: .*)?$", process.stdout, re.MULTILINE)
    own = [error for error in errors if not re.search("TuneError|ActorDiedError", error)]
    return (own or [process.stdout[-300:]])[0][:300]


def main():
    download()
    every = sorted(path.stem for path in (PROGRAMS / "examples").glob("[a-z]*.py"))
    left_out = " ".join(LEFT_OUT.values()).split()
    names, ran = sys.argv[1:] or [name for name in every if name not in left_out], 0
    with ThreadPoolExecutor(2) as pool:
        for name, cause in zip(names, pool.map(cause_of_failure, names), strict=True):
            print(f"{name}: {cause or 'runs'}", flush=True)
            ran += cause is None
    print(f"{ran} of {len(names)} run. {len(left_out)} of the {len(every)} are left out.")


if __name__ == "__main__":
    main()
