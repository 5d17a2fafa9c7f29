"""Runs the wheel's own `execution_plan` of each algorithm on the layer's operators and workers."""

import ast
import contextlib

from rollflow.rllib.agents.registry import get_trainer_class

from tests.rllib.wheel import local_ray  # noqa: F401
from tests.rllib.wheel.download import PROGRAMS

REPLAY = {"learning_starts": 64, "train_batch_size": 32}
PLANS = {
    "A2C": ("a3c/a2c", {}),
    "A3C": ("a3c/a3c", {}),
    "PPO": ("ppo/ppo", {"train_batch_size": 400, "num_sgd_iter": 2}),
    "IMPALA": ("impala/impala", {"num_gpus": 0}),
    "SimpleQ": ("dqn/simple_q", REPLAY),
    "DQN": ("dqn/dqn", REPLAY),
    "APEX": (
        "dqn/apex",
        REPLAY
        | {
            "num_gpus": 0,
            "prioritized_replay": True,
            "buffer_size": 9999,
            "optimizer": {"num_replay_buffer_shards": 1},
        },
    ),
    "MARWIL": ("marwil/marwil", {"train_batch_size": 200}),
}


def plan_in(module):
    """Returns a module's `execution_plan`, with the helpers and imports that it uses."""
    namespace = {}
    for node in ast.parse((PROGRAMS / "agents" / f"{module}.py").read_text()).body:
        methods = [
            one for one in getattr(node, "body", ()) if getattr(one, "name", "") == "execution_plan"
        ]
        for method in methods:
            method.decorator_list = []
        for part in methods or _one_name_each(node):
            # The rest of the module defines RLlib's own trainer, which this replaces.
            with contextlib.suppress(ImportError, NameError):
                exec(compile(ast.Module([part], []), module, "exec"), namespace)
    return namespace["execution_plan"]


def _one_name_each(node):
    if isinstance(node, ast.ImportFrom):
        return [
            ast.copy_location(ast.ImportFrom(node.module, [name], 0), node) for name in node.names
        ]
    is_logger = ast.unparse(node).startswith("logger =")
    return (
        [node] if is_logger or isinstance(node, ast.Import | ast.FunctionDef | ast.ClassDef) else []
    )


if __name__ == "__main__":
    for name, (module, changes) in PLANS.items():
        config = {
            "framework": "torch",
            "min_time_s_per_reporting": 0,
            "timesteps_per_iteration": 200,
        }
        config |= {
            "num_workers": int(name in ("A3C", "IMPALA", "APEX")),
            "compile": False,
            **changes,
        }
        trainer_class = get_trainer_class(name).with_updates(execution_plan=plan_in(module))
        with trainer_class(config, "CartPole-v1") as trainer:
            before = trainer.get_policy().get_weights()["policy.head.weight"]
            trained = [trainer.train()["info"]["num_steps_trained"] for _ in range(3)]
            assert trained[-1] > trained[0] > 0, (name, trained)
            assert (trainer.get_policy().get_weights()["policy.head.weight"] != before).any(), name
        print(name, flush=True)
