"""The stock plans use only what a user's plan can."""

import ast
import importlib
import inspect
import pkgutil

import pytest

import rollflow.algorithms
from rollflow import build_trainer, execution
from rollflow.policies import PPOPolicy

PACKAGES = ["batches", "dataflow", "execution", "policies", "workers"]
MODULES = [module.name for module in pkgutil.iter_modules(rollflow.algorithms.__path__)]


def plan_nodes(tree):
    """The syntax of the bodies of a module's functions, and of each `execution_plan`."""
    methods = [node for cls in tree.body if isinstance(cls, ast.ClassDef) for node in cls.body]
    plans = [node for node in methods if getattr(node, "name", None) == "execution_plan"]
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    return [node for f in functions + plans for statement in f.body for node in ast.walk(statement)]


def is_public(name, value):
    if inspect.ismodule(value):
        return value.__package__ == "rollflow.algorithms"
    packages = [importlib.import_module(f"rollflow.{package}") for package in PACKAGES]
    return any(name in one.__all__ and getattr(one, name) is value for one in packages)


@pytest.mark.parametrize("name", MODULES)
def test_a_plan_uses_only_public_names(name):
    module = importlib.import_module(f"rollflow.algorithms.{name}")
    tree = ast.parse(inspect.getsource(module))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = {a.asname or a.name for i in imports if i.module.startswith("rollflow") for a in i.names}
    nodes = plan_nodes(tree)
    used = ours & {node.id for node in nodes if isinstance(node, ast.Name)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert used and "dataflow" in module.__all__
    assert [one for one in used if not is_public(one, getattr(module, one))] == []
    assert [one for one in attributes if one.startswith("_")] == []


def test_a_built_trainer_uses_the_stock_stages_with_or_without_their_sections():
    def plan(workers, config):
        batches = execution.train_batches(execution.ParallelRollouts(workers), workers, config)
        updates = batches.for_each(execution.sgd_epochs(workers, config))
        published = updates.filter(execution.Publish(workers, 2))
        return execution.StandardMetricsReporting(published, workers, config)

    config = {"env": "CartPole-v1", "train_batch_size": 64, "num_sgd_iter": 1}
    bare = build_trainer("Bare", default_policy=PPOPolicy, execution_plan=plan)
    declared = bare.with_updates(config_sections=[execution.ShufflingConfig])
    for trainer in (bare(config), declared(config | {"shuffle_sequences": False})):
        with trainer:
            assert trainer.train()["info"]["training_step"] == 2
