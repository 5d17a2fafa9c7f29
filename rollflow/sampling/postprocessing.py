"""What happens to a fragment between sampling and leaving its worker."""

from typing import Any

from rollflow.batches import DEFAULT_POLICY_ID, SampleBatch
from rollflow.core.errors import ConfigError, describe
from rollflow.policies import Policy
from rollflow.sampling.callbacks import Hooks
from rollflow.sampling.observer import EpisodeObserver


def works_per_trajectory(policy_class: type[Policy], hooks: Hooks) -> bool:
    if not overrides_trajectory(policy_class):
        return hooks.postprocess is not None
    for cls in policy_class.__mro__:
        if "postprocess_trajectory" in vars(cls):
            break
        if "postprocess_fragment" in vars(cls):
            raise ConfigError(
                f"{cls.__name__}.postprocess_fragment would never run, because a base class works "
                "per trajectory. Override postprocess_trajectory instead."
            )
    return True


def overrides_trajectory(policy_class: type[Policy]) -> bool:
    return policy_class.postprocess_trajectory is not Policy.postprocess_trajectory


def postprocess(worker: Any, batch: SampleBatch, observer: EpisodeObserver | None) -> SampleBatch:
    policy, hooks = worker.get_policy(), worker.hooks
    ended = batch[SampleBatch.EPS_ID][batch[SampleBatch.DONES]] if observer else ()
    if not overrides_trajectory(type(policy)):
        batch = checked(policy.postprocess_fragment(batch))
    if observer is not None:
        if works_per_trajectory(type(policy), hooks):
            parts = [_trajectory(worker, part, observer) for part in batch.split_by_segment()]
            batch = SampleBatch.concat_samples(parts)
        for episode_id in ended:
            del observer.by_id[episode_id]
    if hooks.sample_end is not None:
        hooks.sample_end(samples=batch, worker=worker)
    return batch


def _trajectory(worker: Any, batch: SampleBatch, observer: EpisodeObserver) -> SampleBatch:
    policy, episode = worker.get_policy(), observer.by_id[batch[SampleBatch.EPS_ID][0]]
    if overrides_trajectory(type(policy)):
        batch = checked(policy.postprocess_trajectory(batch, {}, episode))
    if worker.hooks.postprocess is not None:
        worker.hooks.postprocess(
            episode=episode,
            postprocessed_batch=batch,
            policy_id=DEFAULT_POLICY_ID,
            worker=worker,
            policies=worker.policy_map,
        )
    return batch


def checked(batch: Any) -> SampleBatch:
    if not isinstance(batch, SampleBatch):
        raise TypeError(f"Postprocessing must return the SampleBatch, not {describe(batch)}.")
    return batch
