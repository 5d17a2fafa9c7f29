"""Sampling a fragment from an environment of tensors, all on its device.

A step reads and writes only tensors that stay in place, and finds its column of the fragment
through a counter among them. So one compiled call, or one CUDA graph, serves every step.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rollflow.backends.torch import devices
from rollflow.backends.torch.inference import CompiledCalls
from rollflow.batches import SampleBatch
from rollflow.core.arrays import to_device, to_numpy
from rollflow.core.nests import Nest, leaves, map_leaves, with_leaves
from rollflow.envs.spaces import ACTION_MASK, has_action_mask
from rollflow.envs.torch import by_row
from rollflow.envs.vector import Leaves, NativeEnvs
from rollflow.models.features import choice_sizes
from rollflow.tensors import ops

_FEWEST_ENVS_FOR_THREADS = 1024
_NOISE_TYPES = {"normal_like": torch.float32}  # The others are doubles, as NumPy's are.


class Outcomes(NamedTuple):
    """All that the host learns of a fragment, as [envs, steps] arrays."""

    rewards: np.ndarray
    terminateds: np.ndarray
    truncateds: np.ndarray
    faults: np.ndarray
    """Where a value is not finite or is outside its categories, or a mask allows nothing."""
    lacks_last_obs: np.ndarray
    """Where the environment would have had to give an episode's last observation, and did not."""


class Rollout:
    """Samples fragments of `length` steps with a policy's `TensorActor`, starting from `obs`."""

    def __init__(self, envs: NativeEnvs, actor: Any, obs: Leaves, length: int) -> None:
        self._envs, self._actor, self._length = envs, actor, length
        self._device = actor.device
        self._pure = envs.env if envs.is_pure else None
        self._compiled = CompiledCalls(actor.model, self._pure)
        self._bounds = [
            self._own([*(affine or (0.0, 1.0)), leaf.low, leaf.high])
            if isinstance(leaf, spaces.Box)
            else None
            for leaf, affine in zip(envs.actions.leaves, actor.action_maps, strict=True)
        ]
        self._draws: list[tuple[str, Tensor]] = []
        self._initial = self._own(list(actor.initial_state))
        self._memory = self._allocate(self._own(envs.observations.unflatten(obs)))

    def serves(self, actor: Any) -> bool:
        """Whether it does what a `Rollout` made for this actor would."""
        return actor.key == self._actor.key

    def _own(self, nest: Nest) -> Nest:
        """Returns a copy on the device."""
        return map_leaves(
            lambda x: to_device(x, self._device).clone(memory_format=torch.contiguous_format), nest
        )

    @torch.no_grad()
    def _allocate(self, obs: Nest) -> dict[str, Any]:
        """Tries a step, to learn which noise the policy draws and which columns it gives."""

        def note_draw(name: str, like: Tensor) -> Tensor:
            noise = like.new_zeros(like.shape, dtype=_NOISE_TYPES.get(name, torch.float64))
            self._draws.append((name, noise))
            return noise

        affine, count, length = self._own(self._actor.affine), self._envs.num_envs, self._length
        state = self._own([part.expand(count, *part.shape) for part in self._initial])
        with devices.generators_kept(self._device):
            actions, after, extras = self._choose(obs, state, affine, note_draw)
        self._remembers_rewards = len(after) < len(state)
        flags = torch.zeros(count, dtype=torch.bool, device=self._device)
        row = {
            **extras,
            **dict.fromkeys([SampleBatch.OBS, SampleBatch.NEXT_OBS], obs),
            **dict.fromkeys([SampleBatch.TERMINATEDS, SampleBatch.TRUNCATEDS], flags),
            SampleBatch.ACTIONS: actions,
            SampleBatch.REWARDS: flags.double(),
            **dict.fromkeys([SampleBatch.STATE_IN, SampleBatch.STATE_OUT] if state else [], state),
        }
        memory = {
            "step": torch.zeros(1, dtype=torch.int64, device=self._device),
            "obs": obs,
            "policy_state": state,
            "awaits_reset": flags,
            "affine": affine,
            "noise": [noise.new_zeros((length, *noise.shape)) for _, noise in self._draws],
            "for_env": self._own(actions),
            "grids": map_leaves(lambda x: x.new_zeros((count, length, *x.shape[1:])), row),
        }
        if self._pure:
            state = memory["state"] = self._own(self._pure.state)
            memory["starts"] = map_leaves(lambda x: x.new_zeros((length, *x.shape)), state)
        return memory

    @torch.no_grad()
    def run(
        self, actor: Any, obs: Leaves, state: Leaves, step_numbers: Iterable[int]
    ) -> tuple[dict[str, Nest], Outcomes, Leaves, Leaves]:
        """Returns the columns as [envs, steps, ...], the outcomes, and the next `obs` and `state`.

        With a memory, `state_in` and `state_out` hold the policy's state around every step.
        """
        memory, layout = self._memory, self._envs.observations
        self._fill(memory["obs"], layout.unflatten(obs))
        self._fill(
            [memory["policy_state"], memory["awaits_reset"]], [state, self._envs.awaits_reset]
        )
        self._fill(memory["affine"], actor.affine)
        self._draw_noise(actor)
        memory["step"].zero_()
        if self._pure:
            self._fill(memory["state"], self._pure.state)
            self._fill(memory["starts"], self._pure.draw_states(self._envs.num_envs * self._length))
        step, lacks_last_obs = self._step_function(actor), np.zeros(self._length, bool)
        for number in step_numbers:
            step()
            if not self._pure:
                lacks_last_obs[number] = not self._step_env()
        if self._pure:
            self._pure.state = self._own(memory["state"])
        grids, obs, state = (self._own(memory[name]) for name in ("grids", "obs", "policy_state"))
        return grids, self._outcomes(grids, lacks_last_obs), layout.flatten(obs), state

    def _fill(self, own: Nest, values: Nest) -> None:
        for tensor, value in zip(leaves(own), leaves(values), strict=True):
            tensor.copy_(to_device(value, self._device).reshape(tensor.shape))

    def _draw_noise(self, actor: Any) -> None:
        """On the CPU it is the noise that the policy would draw for NumPy environments."""
        draws = [getattr(actor.exploration, n, None) or getattr(ops, n) for n, _ in self._draws]
        if devices.is_accelerator(self._device):
            for draw, noise in zip(draws, self._memory["noise"], strict=True):
                noise.copy_(draw(noise, None))
            return
        rooms = list(zip(draws, map(Tensor.numpy, self._memory["noise"]), strict=True))
        for step in range(self._length):
            for draw, room in rooms:
                room[step] = draw(room[step], actor.rng)

    def _step_function(self, actor: Any) -> Callable[[], Any]:
        """Acts, and steps a pure environment too."""

        def function(*tensors: Tensor) -> list[Tensor]:
            step(with_leaves(self._memory, list(tensors)))
            return []

        step, compiled = self._act_and_advance if self._pure else self._act, None
        if actor.may_trace:
            is_wide = self._envs.num_envs >= _FEWEST_ENVS_FOR_THREADS
            threads = (actor.threads or torch.get_num_threads()) if is_wide else 1
            inputs = leaves(self._memory)
            compiled = self._compiled.get(None, function, inputs, actor.fuses_kernels, threads)
        return compiled or functools.partial(step, self._memory)

    def _choose(self, *given: Any) -> tuple[Nest, list[Tensor], dict[str, Nest]]:
        layout = self._envs.actions
        actions, after, extras = self._actor.step(*given)
        pairs = zip(layout.flatten(actions), layout.kinds, strict=True)
        cast = [leaf.to(devices.torch_dtype(dtype)) for leaf, (_, dtype) in pairs]
        return layout.unflatten(cast), after, extras

    def _act(self, memory: Mapping[str, Any]) -> None:
        layout, noise = self._envs.actions, iter(_of_this_step(memory, "noise"))
        obs, state = memory["obs"], memory["policy_state"]
        actions, after, extras = self._choose(obs, state, memory["affine"], lambda *_: next(noise))
        _store(memory, {**extras, SampleBatch.OBS: obs, SampleBatch.ACTIONS: actions})
        if state:
            _store(memory, {SampleBatch.STATE_IN: state})
            map_leaves(Tensor.copy_, state[: len(after)], after)
        each = zip(layout.flatten(memory["for_env"]), layout.flatten(actions), strict=True)
        for (for_env, leaf), bounds in zip(each, self._bounds, strict=True):
            if bounds:
                offset, scale, low, high = bounds
                leaf = torch.minimum(torch.maximum(offset + scale * leaf.double(), low), high)
            for_env.copy_(leaf)

    def _act_and_advance(self, memory: Mapping[str, Any]) -> None:
        self._act(memory)
        starts = _of_this_step(memory, "starts")
        state, *outcome = self._envs.env.advance(memory["state"], memory["for_env"], starts)
        self._observe(memory, *outcome)
        map_leaves(Tensor.copy_, memory["state"], state)

    def _step_env(self) -> bool:
        """Steps an environment that is not pure. Returns whether it gave last observations."""
        envs, layout = self._envs, self._envs.observations
        obs, *outcome, infos = envs.step_as_it_is(self._own(self._memory["for_env"]))
        rewards, terminateds, truncateds = (to_device(part, self._device) for part in outcome)
        last, final = layout.flatten(obs), envs.conventions.last_obs_in(infos)
        if isinstance(final, list | np.ndarray):  # An entry for each environment, or None.
            last = [leaf.clone() for leaf in last]
            for env in (env for env, value in enumerate(final) if value is not None):
                self._fill([leaf[env] for leaf in last], layout.flatten(final[env]))
        elif final is not None:
            dones = torch.logical_or(terminateds, truncateds)
            last = by_row(dones, layout.flatten(final), last)
        self._observe(self._memory, obs, rewards, terminateds, truncateds, layout.unflatten(last))
        return final is not None or not envs.conventions.resets_in_the_same_step

    def _observe(
        self,
        memory: Mapping[str, Any],
        obs: Nest,
        rewards: Tensor,
        terminateds: Tensor,
        truncateds: Tensor,
        last_obs: Nest,
    ) -> None:
        layout = self._envs.observations
        outcome = {
            SampleBatch.NEXT_OBS: layout.unflatten(layout.flatten(last_obs)),
            SampleBatch.REWARDS: rewards,
            SampleBatch.TERMINATEDS: terminateds,
            SampleBatch.TRUNCATEDS: truncateds,
        }
        _store(memory, outcome)
        for own, leaf in zip(layout.flatten(memory["obs"]), layout.flatten(obs), strict=True):
            own.copy_(leaf)
        if memory["policy_state"]:
            self._remember(memory, rewards, torch.logical_or(terminateds, truncateds))
        memory["step"].add_(1)

    def _remember(self, memory: Mapping[str, Any], rewards: Tensor, dones: Tensor) -> None:
        """Completes the policy's state, and starts it anew for each new episode."""
        state, begins = memory["policy_state"], dones | memory["awaits_reset"]
        if self._remembers_rewards:
            state[-1].copy_(rewards)
        _store(memory, {SampleBatch.STATE_OUT: state})
        map_leaves(Tensor.copy_, state, by_row(begins, self._initial, state))
        if self._envs.conventions.mode is AutoresetMode.NEXT_STEP:
            memory["awaits_reset"].copy_(dones)

    def _outcomes(self, grids: Mapping[str, Nest], lacks_last_obs: np.ndarray) -> Outcomes:
        """Brings them to the host, in one copy."""
        flags = grids[SampleBatch.TERMINATEDS], grids[SampleBatch.TRUNCATEDS], self._faults(grids)
        packed: Any = sum(flag.to(torch.uint8) * 2**bit for bit, flag in enumerate(flags))
        rewards, codes = to_numpy(torch.stack([grids[SampleBatch.REWARDS], packed]))
        codes = codes.astype(np.uint8)
        terminateds, truncateds, faults = (codes & 2**bit > 0 for bit in range(len(flags)))
        lacking = (terminateds | truncateds) & lacks_last_obs
        return Outcomes(rewards, terminateds, truncateds, faults, lacking)

    def _faults(self, grids: Mapping[str, Nest]) -> Tensor:
        observations, actions = self._envs.observations, self._envs.actions
        layouts = dict.fromkeys([SampleBatch.OBS, SampleBatch.NEXT_OBS], observations)
        sound = [grids[SampleBatch.REWARDS].isfinite()]
        shape = *sound[0].shape, -1
        for name, layout in (layouts | {SampleBatch.ACTIONS: actions}).items():
            for space, grid in zip(layout.leaves, layout.flatten(grids[name]), strict=True):
                if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                    size: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
                    start, stop = self._own([space.start, space.start + size])
                    sound.append((grid >= start) & (grid < stop))
                elif grid.is_floating_point():
                    sound.append(grid.isfinite())
        if has_action_mask(observations.space):
            masks = [
                leaf.reshape(shape) > 0 for leaf in leaves(grids[SampleBatch.OBS][ACTION_MASK])
            ]
            sound += [
                part.any(-1) for part in torch.cat(masks, -1).split(choice_sizes(actions), -1)
            ]
        return ~torch.stack([part.reshape(shape).all(-1) for part in sound]).all(0)


def _of_this_step(memory: Mapping[str, Any], name: str) -> Nest:
    return map_leaves(lambda tensor: tensor.index_select(0, memory["step"])[0], memory[name])


def _store(memory: Mapping[str, Any], row: Mapping[str, Nest]) -> None:
    """Writes these columns of the current step."""

    def store(grid: Tensor, value: Tensor) -> None:
        grid.index_copy_(1, memory["step"], value.to(grid.dtype).unsqueeze(1))

    for name, value in row.items():
        map_leaves(store, memory["grids"][name], value)
