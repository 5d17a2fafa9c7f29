"""`ModelV2`: what RLlib 1.x's models share, in either framework."""

import contextlib
import dataclasses
import weakref
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.nests import leaves
from rollflow.core.settings import Config
from rollflow.rllib.preprocessors import restore_original_dimensions
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

# Kept apart from the models, whose attributes count as state that is saved and sent to workers.
_SCRATCH: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def scratch_of(model: Any, name: str) -> dict[str, Any]:
    """Returns a dictionary that belongs to a model, and is no part of its state."""
    return _SCRATCH.setdefault(model, {}).setdefault(name, {})


@dataclasses.dataclass
class ViewRequirement:
    """A model's input that is `data_col` at earlier steps. `shift` is -1, a list, or `"-3:0"`."""

    data_col: str | None = None
    space: Any = None
    shift: Any = 0
    index: int | None = None
    batch_repeat_value: int = 1
    used_for_compute_actions: bool = True
    used_for_training: bool = True

    def steps(self) -> np.ndarray:
        """Returns the shifts as an array, which for a single one has no axis."""
        if isinstance(self.shift, str):
            first, last = map(int, self.shift.split(":")[:2])
            return np.arange(first, last + 1)
        return np.array(self.shift)


def shifted_views(model: Any) -> dict[str, ViewRequirement]:
    """Returns those of a model's inputs, other than its state, that come from earlier steps."""
    views = getattr(model, "view_requirements", {}).items()
    return {
        name: view
        for name, view in views
        if view.used_for_compute_actions and view.steps().any() and not name.startswith("state_")
    }


class InputDict(ChainMap[str, Any]):
    """Columns that are read from a batch when they are asked for, and may be added to."""

    is_training = False

    def __len__(self) -> int:
        return int(leaves(self[SampleBatch.OBS])[0].shape[0])

    count = property(__len__)

    def copy(self, shallow: bool = True) -> "InputDict":
        """Returns one with the same columns."""
        return InputDict({}, self)

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"There is no column {name!r} here. A model that reads earlier steps, such as "
            "'prev_actions', must list them in its view_requirements."
        )


class ModelV2:
    """The base of models. A subclass defines `forward(input_dict, state, seq_lens)`."""

    framework = "torch"

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: Any,
        model_config: Config,
        name: str,
        **_: Any,
    ) -> None:
        self.obs_space, self.action_space, self.num_outputs = obs_space, action_space, num_outputs
        self.model_config, self.name, self.time_major = model_config, name, False

    @property
    def view_requirements(self) -> dict[str, ViewRequirement]:
        """The inputs that it takes besides `obs`, by name."""
        return scratch_of(self, "views")

    @view_requirements.setter
    def view_requirements(self, views: Mapping[str, ViewRequirement]) -> None:
        self.view_requirements.update(views)

    @property
    def tower_stats(self) -> dict[str, Any]:
        """Where a loss leaves values for the policy's statistics."""
        return scratch_of(self, "tower_stats")

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        """Returns the outputs, [rows, num_outputs], and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def __call__(self, input_dict: Any, state: Any = None, seq_lens: Any = None) -> Any:
        given, obs = InputDict({}, input_dict), input_dict[SampleBatch.OBS]
        given.is_training = given["is_training"] = self._is_training()
        if hasattr(obs, "shape"):
            given["obs_flat"] = ops.reshape(obs, (obs.shape[0], -1))
        elif "obs_flat" not in input_dict:  # Or an outer model has restored them.
            given["obs_flat"] = obs
        given[SampleBatch.OBS] = restore_original_dimensions(obs, self.obs_space)
        for name, view in shifted_views(self).items():
            if name not in given:  # As at the start of an episode.
                given[name] = ops.constant(leaves(obs)[0], self._blank(view, len(given)))
        state = list(state or ())
        while (name := f"state_in_{len(state)}") in input_dict:
            state.append(input_dict[name])
        if state:
            given.update({f"state_in_{index}": part for index, part in enumerate(state)})
            seq_lens = input_dict[SampleBatch.SEQ_LENS] if seq_lens is None else seq_lens
            given[SampleBatch.SEQ_LENS] = seq_lens
        result = self.forward(given, state, seq_lens)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ConfigError(f"{type(self).__name__}.forward must return (outputs, state).")
        scratch_of(self, "last")["output"] = result[0]
        return result[0], list(result[1] or state)

    def _blank(self, view: ViewRequirement, rows: int) -> np.ndarray:
        space = {"obs": self.obs_space, "actions": self.action_space}.get(view.data_col or "")
        return np.zeros((rows, *view.steps().shape, *getattr(space, "shape", ())), np.float32)

    def _is_training(self) -> bool:
        raise NotImplementedError

    def from_batch(self, train_batch: Any, is_training: bool = True) -> Any:
        """Runs the model on a batch."""
        return self(train_batch)

    def get_initial_state(self) -> list[Any]:
        """Returns one row's state at the start of an episode."""
        return []

    def custom_loss(self, policy_loss: Any, loss_inputs: Any) -> Any:
        """Override it to add to the policy's loss, which in PyTorch comes as a list."""
        return policy_loss

    def metrics(self) -> dict[str, Any]:
        """Override it to report numbers, which a learner's `info` has under `model`."""
        return {}

    def last_output(self) -> Tensor:
        """Returns the outputs of its latest call."""
        return scratch_of(self, "last")["output"]

    def is_time_major(self) -> bool:
        """Returns False: sequences come one after another."""
        return False

    def context(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that does nothing."""
        return contextlib.nullcontext()


def add_time_dimension(
    padded_inputs: Tensor, *, max_seq_len: Any = None, seq_lens: Any = None, **_: Any
) -> Tensor:
    """Returns rows that are padded sequences, one after another, as [sequences, steps, ...]."""
    steps = padded_inputs.shape[0] // seq_lens.shape[0] if max_seq_len is None else max_seq_len
    return ops.reshape(padded_inputs, (-1, steps, *padded_inputs.shape[1:]))


class Recurrent(ModelV2):
    """Gives `forward_rnn(inputs, state, seq_lens)` the flat observations, with an axis of time."""

    forward_rnn: Any

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        inputs = add_time_dimension(ops.to_float(input_dict["obs_flat"]), seq_lens=seq_lens)
        outputs, state = self.forward_rnn(inputs, state, seq_lens)
        return ops.reshape(outputs, (-1, self.num_outputs)), state


def dense_plan(config: Config, num_outputs: int | None) -> tuple[list[int], list[int], Any, Any]:
    """Returns a fully connected model's widths, those of its critic, its activation and outputs.

    The outputs are None if it ends with its last hidden layer.
    """
    widths = [*config.get("fcnet_hiddens", ()), *config.get("post_fcnet_hiddens", ())]
    activation = config.get(
        "fcnet_activation" if config.get("fcnet_hiddens") else "post_fcnet_activation"
    )
    outputs = num_outputs // 2 if num_outputs and config.get("free_log_std") else num_outputs
    if outputs and config.get("no_final_linear"):
        return [*widths[:-1], outputs], widths, activation, None
    return widths, widths, activation, outputs
