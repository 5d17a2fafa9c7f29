"""`build_policy_class`."""

from collections.abc import Callable, Sequence
from typing import Any

from rollflow.batches import SampleBatch
from rollflow.core.settings import Config
from rollflow.policies.gradient_policy import GradientPolicy


def build_policy_class(
    name: str,
    framework: str | None = None,
    *,
    loss_fn: Callable[..., Any],
    postprocess_fn: Callable[..., SampleBatch] | None = None,
    stats_fn: Callable[..., dict[str, Any]] | None = None,
    optimizer_fn: Callable[..., Any] | None = None,
    make_model: Callable[..., Any] | None = None,
    extra_action_out_fn: Callable[..., dict[str, Any]] | None = None,
    before_init: Callable[..., None] | None = None,
    after_init: Callable[..., None] | None = None,
    mixins: Sequence[type] | None = None,
    get_default_config: Callable[[], Config] | None = None,
    hyper_keys: Sequence[str] | None = None,
) -> type[GradientPolicy]:
    """A `GradientPolicy` class made of these functions. `framework` None means any."""
    return GradientPolicy.with_updates(
        name,
        framework=framework,
        loss_fn=loss_fn,
        postprocess_fn=postprocess_fn,
        stats_fn=stats_fn,
        optimizer_fn=optimizer_fn,
        make_model=make_model,
        extra_action_out_fn=extra_action_out_fn,
        before_init=before_init,
        after_init=after_init,
        mixins=mixins,
        get_default_config=get_default_config,
        hyper_keys=hyper_keys,
    )
