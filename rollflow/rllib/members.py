"""The methods and attributes of RLlib's classes that are not here, each with what to use instead.

They make the errors, the findings of `rollflow rllib check`, and a table in the manual.
"""

from typing import Any, TypeVar

from rollflow.core.errors import ConfigError

T = TypeVar("T")

OWN_GRADIENTS = "Override learn_on_batch, or define the policy's objectives()."
_OWN_STATE = "Override get_own_state and set_own_state."
_ONNX = 'Call trainer.export_model("onnx", folder).'
_FOLDERS = "Use save and restore, which take a folder."
_FILTERS = "A filter's moments are among its policy's weights, and the policy applies it."

NEVER_CALLED = {
    "Trainer": {
        **dict.fromkeys(("__getstate__", "__setstate__", "_save", "_restore"), _OWN_STATE),
        **dict.fromkeys(("step_attempt", "_train"), "Override step or training_iteration."),
        **dict.fromkeys(("_init", "_setup"), "Override setup, before_init or after_init."),
        "validate_env": "Check the environment in on_sub_environment_created.",
    },
    "Policy": {
        **dict.fromkeys(("extra_grad_process", "gradients", "build_apply_op"), OWN_GRADIENTS),
        "extra_compute_grad_fetches": "Override extra_grad_info.",
        "extra_compute_action_fetches": "Override extra_action_out.",
    },
}
"""Hooks that a subclass may not define, because nothing would call them."""

MISSING = {
    "Trainer": {
        **dict.fromkeys(("save_to_object", "restore_from_object"), _FOLDERS),
        **dict.fromkeys(("export_policy_model", "export_policy_checkpoint"), _ONNX),
        **dict.fromkeys(("import_model", "import_policy_model_from_h5"), "Call set_weights."),
    },
    "Policy": {"_optimizers": "Set `cur_lr`, or keep what your `optimizer` method returns."},
    "RolloutWorker": dict.fromkeys(("filters", "get_filters", "sync_filters"), _FILTERS),
    "MultiAgentEnv": {"with_agent_groups": "Write an environment that joins the agents."},
    "Episode": {
        "batch_builder": "An episode does not show its rows. Use on_postprocess_trajectory.",
        "new_batch_builder": "Add further rows in postprocess_trajectory.",
        "rnn_state_for": "Read `state_out_0` in postprocess_trajectory.",
        **dict.fromkeys(
            ("last_pi_info_for", "last_extra_action_outs_for"),
            "Read that column in on_postprocess_trajectory.",
        ),
    },
}


def refuse_uncalled_hooks(cls: type, base: str) -> None:
    """Raises if a new subclass of `base` defines a method that would never be called."""
    for name, advice in NEVER_CALLED[base].items():
        if name in vars(cls):
            raise ConfigError(f"{cls.__name__}.{name} would never be called. {advice}")


class _Missing:
    """An attribute that says what to use instead, unless an instance has been given its own."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        raise AttributeError(self._message)


def with_advice(cls: type[T]) -> type[T]:
    """A class decorator that gives each of its `MISSING` attributes a helpful error."""
    for name, advice in MISSING[cls.__name__].items():
        setattr(cls, name, _Missing(f"There is no {cls.__name__}.{name}. {advice}"))
    return cls
