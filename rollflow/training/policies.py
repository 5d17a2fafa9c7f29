"""Which of a trainer's settings each of its policies gets."""

from collections.abc import Iterable

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, merged, refuse_unknown_keys
from rollflow.policies import Policy
from rollflow.training.config import declared
from rollflow.workers.policy_setup import WITHOUT_NORMALIZERS, Specs
from rollflow.workers.policy_specs import read_multiagent

_SAMPLING_KEYS_OF_A_POLICY = ("explore", "clip_rewards", "extra_columns")
# A policy declares or reads these, but it is the plan that applies them, to all policies alike.
_READ_BY_THE_PLAN = ("num_sgd_iter", "sgd_minibatch_size", "num_gpus_per_worker")
_OF_THE_RUN = ("framework", "num_gpus", "_fake_gpus", *_READ_BY_THE_PLAN)


def keys_of(classes: Iterable[type[Policy]]) -> list[str]:
    """Returns the config keys that these policy classes declare."""
    keys: list[str] = []
    for cls in classes:
        keys += declared(cls.get_default_config())
        keys += (key for section in cls.all_sections() for key in section.fields_by_key())
    return keys


def listed_classes(config: Config) -> list[type[Policy]]:
    """Returns the policy classes that `multiagent` names."""
    specs = read_multiagent(config)["policies"].values()
    return [spec.policy_class for spec in specs if spec.policy_class is not None]


def policy_specs(config: Config, given: Config, defaults: Config, usual: type[Policy]) -> Specs:
    """Returns each policy's class, and the settings in which it differs from `config`.

    `config` is resolved from `given` and the trainer's `defaults`, for the `usual` class.
    """
    specs = {}
    for name, spec in read_multiagent(config)["policies"].items():
        cls, own = spec.policy_class or usual, declared(spec.config or {})
        _check_own_keys(name, cls, own, config)
        if cls is not usual:
            own = merged(_for_another_class(cls, config, given, defaults, usual), own)
        specs[name] = spec._replace(policy_class=cls, config=own)
    return specs


def _check_own_keys(name: str, cls: type[Policy], own: Config, config: Config) -> None:
    keys = [*keys_of([cls]), *_SAMPLING_KEYS_OF_A_POLICY]
    refuse_unknown_keys(own, [*keys, *config], f"multiagent.policies.{name}.config.")
    for key, value in own.items():
        is_its_own = key in keys and key not in _READ_BY_THE_PLAN
        if not is_its_own and (key not in config or value != config[key]):
            raise ConfigError(
                f"Policy {name!r} cannot have its own {key!r}, which {cls.__name__} does not "
                "apply. Set it in the trainer's config."
            )


def _for_another_class(
    cls: type[Policy], config: Config, given: Config, defaults: Config, usual: type[Policy]
) -> Config:
    """Returns the settings of `cls`, without the defaults that are tuned for the `usual` class."""
    its = declared(cls.get_default_config())
    chosen = merged(its, defaults) if issubclass(cls, usual) else merged(defaults, its)
    chosen = merged(chosen, declared(given))
    own = {key: chosen[key] for key in its}
    for section in cls.all_sections():
        own |= section.read(chosen)
    if not cls.uses_normalizers:
        own |= WITHOUT_NORMALIZERS
    shared = {"seed", *(key for key in _OF_THE_RUN if key in config and key not in its)}
    return {key: value for key, value in own.items() if key not in shared}
