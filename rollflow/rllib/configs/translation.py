"""Turning a config of RLlib's into one that Rollflow reads too, and back.

The result keeps RLlib's keys and adds ours. Where ours needs another value under the same name, or
no such nested key, RLlib's is kept in the list under `rllib`.
"""

from collections.abc import Callable
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.registry import Registry
from rollflow.core.settings import Config, merged
from rollflow.distributions.custom import DISTRIBUTIONS
from rollflow.models.config import ModelConfig
from rollflow.models.custom import MODELS
from rollflow.rllib.callbacks import for_workers
from rollflow.rllib.configs.defaults import MODEL_DEFAULTS
from rollflow.rllib.configs.keys import is_set
from rollflow.rllib.env_ids import todays_id
from rollflow.rllib.logged_data import input_creator
from rollflow.rllib.preprocessors import PREPROCESSORS
from rollflow.workers.policy_specs import MULTIAGENT_DEFAULTS

KEPT = "rllib"
NETWORK = "rllib_model"
"""The key with the settings that the policy's model is made from, in RLlib's form."""
_ABSENT = "no such key"
_NESTED = "model", "multiagent", "evaluation_config"
_REGISTRIES: dict[str, Registry] = {
    "custom_model": MODELS,
    "custom_action_dist": DISTRIBUTIONS,
    "custom_preprocessor": PREPROCESSORS,
}
_NEWER_NAMES = {
    "evaluation_num_episodes": "evaluation_duration",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "min_iter_time_s": "min_time_s_per_reporting",
    "num_data_loader_buffers": "num_multi_gpu_tower_stacks",
    "monitor": "record_env",
}
_OUR_NAMES = {
    "max_sample_requests_in_flight_per_worker": "max_requests_in_flight_per_worker",
    "decay": "rmsprop_decay",
    "epsilon": "rmsprop_epsilon",
    "replay_buffer_size": "buffer_size",
    "actor_lr": "lr",
}
_OF_A_BUFFER = {
    "learning_starts": 1000,
    "prioritized_replay": None,
    "prioritized_replay_alpha": 0.6,
    "prioritized_replay_beta": 0.4,
    "prioritized_replay_eps": 1e-6,
}
_FOR_EVALUATION = """
    env env_config explore horizon soft_horizon no_done_at_end render_env record_env monitor input
    input_evaluation in_evaluation exploration_config
""".split()

Settings = dict[str, Any]


def as_rllib(config: Config) -> Settings:
    """Returns a copy with RLlib's values again, but for any that has been changed since."""
    config = merged(config, {})
    for parent, key, theirs, ours in config.pop(KEPT, ()):
        section = config if parent is None else config.setdefault(parent, {})
        if section.get(key, ours) == ours:
            section[key] = theirs
            if theirs == _ABSENT:
                del section[key]
    return config


def for_rollflow(config: Config, finish: Callable[[Settings], None] | None = None) -> Settings:
    """Translates a whole config, or one that has been translated. `finish` may change more."""
    theirs = _tidied(as_rllib(config))
    ours = merged(theirs, {})
    for rule in (_run, _learning, _model, _replay, _evaluation, finish):
        if rule:
            rule(ours)
    ours[KEPT] = [
        [parent, key, value, now.get(key, _ABSENT)]
        for parent in (None, *_NESTED)
        for before, now in [(theirs[parent], ours[parent]) if parent else (theirs, ours)]
        for key, value in ((dict.fromkeys(now, _ABSENT) if parent else {}) | before).items()
        if parent or key not in (*_NESTED, NETWORK)
        if key not in now or not (now[key] is value or now[key] == value)
    ]
    return ours


def _tidied(config: Settings) -> Settings:
    """Makes the changes that keep a config in RLlib's form: newer names, and looked-up ones."""
    for old, new in _NEWER_NAMES.items():
        if is_set(config.get(old)):
            config[new] = config[old]
    for model in (config["model"], config.get("policy_model", {})):
        for key, registry in _REGISTRIES.items():
            if isinstance(name := model.get(key), str):  # A worker has no registrations.
                is_dotted = ":" not in name and not registry.find(name)
                model[key] = registry.resolve(":".join(name.rsplit(".", 1)) if is_dotted else name)
    model = config["model"]
    if is_set(both := model["lstm_use_prev_action_reward"]):
        model["lstm_use_prev_action"] = model["lstm_use_prev_reward"] = both
    for key in ("_disable_preprocessor_api", "_disable_action_flattening"):
        model[key] = config[key] = bool(model[key] or config[key])
    if buffer := config.get("replay_buffer_config"):
        buffer |= {key: config[key] for key in _OF_A_BUFFER if is_set(config.get(key))}
        buffer |= {"capacity": config["buffer_size"]} if is_set(config.get("buffer_size")) else {}
    config["simple_optimizer"] = config["simple_optimizer"] is True
    config["callbacks"] = for_workers(config["callbacks"])
    config["env"] = todays_id(config["env"])
    return config


def _run(config: Settings) -> None:
    config["framework"] = "tf2" if config["framework"] in ("tf", "tfe") else config["framework"]
    config["framework"] = config["framework"] or "torch"
    config["recreate_failed_workers"] |= config["ignore_worker_failures"]
    if config["num_cpus_for_driver"] == 1:
        config["num_cpus_for_driver"] = "auto"
    config["min_iter_time_s"] = None
    steps = config["timesteps_per_iteration"], config["min_sample_timesteps_per_reporting"]
    config["timesteps_per_iteration"] = max(steps[0] or 0, steps[1] or 0, 0)
    config["observation_filter"] = config["observation_filter"].removeprefix("Concurrent")
    agents = config["multiagent"] = {key: config["multiagent"][key] for key in MULTIAGENT_DEFAULTS}
    agents["policies"] = agents["policies"] or None
    config["input_creator"] = input_creator(config["input"])
    if config["input_creator"]:
        config["input"] = "sampler"
    if config["input"] == "sampler":
        config |= {"input_evaluation": [], "actions_in_input_normalized": None}
    if config["env"] is not None:
        config["observation_space"] = config["action_space"] = None


def _learning(config: Settings) -> None:
    config |= {ours: config[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in config}
    config |= {"grad_clip": config.get("grad_clip") or None}
    config.setdefault("adam_epsilon", 1e-8)
    config |= {key: value for key, value in config["optimizer"].items() if key != "debug"}
    if config.get("_separate_vf_optimizer"):
        config["vf_lr"] = config["_lr_vf"]
    if not config.get("use_kl_loss", True):
        config["kl_coeff"] = 0.0
    if config.get("kl_target") == 0 and not config["kl_coeff"]:
        config["kl_target"] = 0.01
    if not config.get("smooth_target_policy", True):
        config["target_noise"] = 0.0
    if config.get("target_entropy", "auto") is None:
        config["target_entropy"] = "auto"
    if rates := config.get("optimization"):
        names = {"lr": "actor", "critic_lr": "critic", "alpha_lr": "entropy"}
        config |= {ours: rates[f"{theirs}_learning_rate"] for ours, theirs in names.items()}
    if "vf_coeff" in config:
        config["max_weight"] = 1e30  # RLlib's MARWIL has no limit.


def _model(config: Settings) -> None:
    model = config["model"]
    if model["custom_model"] and ("policy_model" in config or "actor_hiddens" in config):
        raise ConfigError(
            "SAC, CQL, DDPG and TD3 make their own critics, so they take no 'model.custom_model'. "
            "SAC and CQL take an actor of your own as 'policy_model.custom_model'."
        )
    if config.get("Q_model", {}).get("custom_model"):
        raise ConfigError("'Q_model.custom_model' cannot be set. The critics are dense layers.")
    model = merged(model, config.get("policy_model", {}))
    if "actor_hiddens" in config:
        model |= dense_layers(config["actor_hiddens"], config["actor_hidden_activation"])
    is_custom = bool(model["custom_model"])
    if model["no_final_linear"] and not is_custom:
        raise ConfigError("'model.no_final_linear' is for a 'custom_model'. Leave it out.")
    ours = {key: model[key] for key in ModelConfig.fields_by_key().keys() & MODEL_DEFAULTS}
    ours["fcnet_activation"] = model["fcnet_activation"] or "linear"
    ours["use_lstm"] = model["use_lstm"] and not is_custom
    if model["use_attention"]:
        if model["attention_memory_training"] != model["attention_memory_inference"]:
            raise ConfigError(
                "The transformer has one length of memory. Give 'model.attention_memory_training' "
                "and 'model.attention_memory_inference' the same value."
            )
        ours["attention_memory"] = model["attention_memory_inference"]
        for part in ("action", "reward"):
            ours[f"lstm_use_prev_{part}"] = bool(model[f"attention_use_n_prev_{part}s"])
    elif not model["use_lstm"]:  # A model of the user's asks for these by `view_requirements`.
        ours["lstm_use_prev_action"] = ours["lstm_use_prev_reward"] = False
    config["model"] = dict(sorted(ours.items()))
    # The classes stand under `model` alone, where `load_policy` can replace them.
    own = "custom_model", "custom_action_dist", "custom_model_config"
    config[NETWORK] = {key: value for key, value in model.items() if key not in own}


def dense_layers(hiddens: Any, activation: str | None) -> Settings:
    """Returns the model settings of these layers."""
    return {"fcnet_hiddens": list(hiddens), "fcnet_activation": activation or "linear"}


def _replay(config: Settings) -> None:
    if not (buffer := config.get("replay_buffer_config")):
        return
    config |= {key: buffer.get(key, default) for key, default in _OF_A_BUFFER.items()}
    if config["prioritized_replay"] is None:
        is_older = not buffer.get("_enable_replay_buffer_api")
        config["prioritized_replay"] = is_older or "Prioritized" in buffer["type"]
    config["buffer_size"] = buffer["capacity"]
    rule = config["exploration_config"]
    config["per_worker_exploration"] = rule["type"] == "PerWorkerEpsilonGreedy"
    plain = {"double_q": False, "dueling": False, "hiddens": [], "n_step": 1, "burn_in": 0}
    config |= {key: value for key, value in plain.items() if key not in config}


def _evaluation(config: Settings) -> None:
    changes = config["evaluation_config"]
    for key in changes.keys() - _FOR_EVALUATION:
        if changes[key] != config.get(key):
            raise ConfigError(f"'evaluation_config' may change {_FOR_EVALUATION}, but not {key!r}.")
    own_rule = changes.get("exploration_config", config["exploration_config"])
    if changes.get("input", "sampler") != "sampler" or own_rule != config["exploration_config"]:
        raise ConfigError(
            "Evaluation plays in the environment, with the policy's own exploration or none. "
            "Leave 'input' and 'exploration_config' out of 'evaluation_config'."
        )
    ours = {"explore": config["explore"], **changes}
    config["evaluation_config"] = {
        key: ours[key] for key in ("explore", "env_config") if key in ours
    }
    if config["custom_eval_function"] or not config["evaluation_num_workers"]:
        config["evaluation_parallel_to_training"] = False
