"""RLlib's keys: each takes effect, is known to change nothing, or is refused."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from rollflow.rllib.agents import a3c, ddpg, dqn, pg, ppo, sac

from rollflow import ConfigError, load_policy
from rollflow.rllib.configs import keys
from rollflow.rllib.configs.defaults import BY_ALGORITHM
from rollflow.rllib.configs.translation import as_rllib, for_rollflow
from rollflow.rllib.env_ids import SAME_TASK
from rollflow.rllib.paths import NAMES, look_up
from rollflow.rllib.trainers import TRAINERS
from tests.helpers import run_python

SMALL = {
    "framework": "torch",
    "num_workers": 0,
    "num_gpus": 0,
    "compile": False,
    "min_time_s_per_reporting": 0,
    "timesteps_per_iteration": 40,
    "seed": 0,
}
LISTS = keys.TAKES_EFFECT, keys.CHANGES_NOTHING, keys.REFUSED
EVERY_KEY = {key for config in BY_ALGORITHM.values() for key, _ in keys.dotted(config)}


def shapes(trainer):
    weights = trainer.get_policy().get_weights()
    return {n.removesuffix(".weight"): w.shape for n, w in weights.items() if n.endswith(".weight")}


def test_every_key_is_in_exactly_one_list_and_at_most_a_tenth_are_refused():
    assert dict.fromkeys(EVERY_KEY, 1) == {k: sum(k in one for one in LISTS) for k in EVERY_KEY}
    assert len(keys.REFUSED) <= len(EVERY_KEY) / 10


def test_the_layer_reads_each_key_that_takes_effect_and_that_rollflow_lacks():
    folder = Path(keys.__file__).parents[1]
    files = (p for p in folder.rglob("*.py") if p.name not in ("keys.py", "defaults.py"))
    source = "".join(path.read_text() for path in files)
    ours = {k for t in TRAINERS.values() for k, _ in keys.dotted(t.ours.with_defaults({}))}
    ours |= {"multiagent.policies_to_train", "multiagent.policy_mapping_fn"}
    unread = {key.rpartition(".")[2] for key in keys.TAKES_EFFECT.keys() - ours}
    by_pattern = r"\w+_learning_rate|attention_use_n_prev_\w+|extra_python_environs_for_\w+"
    by_pattern += "|max_weight_sync_delay|num_replay_buffer_shards"  # Ape-X's, one level up.
    assert [k for k in unread if f'"{k}"' not in source and not re.fullmatch(by_pattern, k)] == []


@pytest.mark.parametrize("key", keys.REFUSED)
def test_a_refused_key_gives_its_reason(key):
    name = next(n for n, config in BY_ALGORITHM.items() if key in dict(keys.dotted(config)))
    parent, _, inner = key.partition(".")
    with pytest.raises(ConfigError, match=re.escape(keys.REFUSED[key])):
        TRAINERS[name].resolve_config({parent: {inner: "other"} if inner else "other"})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"lamda": 1}, "Did you mean 'lambda'"),
        ({"hiddens": [8]}, "This algorithm does not have it"),
        ({"model": {"fcnet_hidens": [8]}}, "Did you mean 'model.fcnet_hiddens'"),
        ({"exploration_config": {"type": "ParameterNoise"}}, "make_exploration"),
        ({"evaluation_config": {"gamma": 0.5}}, "but not 'gamma'"),
        ({"lr": -1}, "'lr' cannot be -1"),
        ({"env": "Ant-v2"}, "contact forces"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, cause):
    with pytest.raises(ConfigError, match=cause):
        ppo.PPOTrainer.resolve_config(config)


@pytest.mark.parametrize("name", BY_ALGORITHM)
def test_a_translated_config_turns_back_and_translates_to_itself(name):
    once = for_rollflow(BY_ALGORITHM[name])
    back = as_rllib(once)
    tidied = {"callbacks", "simple_optimizer", "replay_buffer_config", "model"}
    assert all(back[key] == value for key, value in BY_ALGORITHM[name].items() if key not in tidied)
    assert back["model"].keys() == BY_ALGORITHM[name]["model"].keys()
    again = for_rollflow(once)
    assert again | {"rllib": None} == once | {"rllib": None}


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    for env in ("CartPole-v1", "Pendulum-v1"):
        with pg.PGTrainer(SMALL | {"output": str(folder / env)}, env) as trainer:
            trainer.train()
    return folder


@pytest.mark.parametrize("framework", ["torch", pytest.param("tf", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(TRAINERS.keys() - {"APEX", "DDPPO"}))
def test_a_trainer_learns_and_resumes_exactly(name, framework, logged, tmp_path):
    env = "Pendulum-v1" if name in ("DDPG", "TD3", "SAC", "CQL") else "CartPole-v0"
    small = {"learning_starts": 20, "train_batch_size": 32, "sgd_minibatch_size": 32}
    small |= {"actor_hiddens": [8], "critic_hiddens": [8], "num_actions": 2, "num_sgd_iter": 1}
    config = SMALL | {key: value for key, value in small.items() if key in BY_ALGORITHM[name]}
    config |= {"framework": framework, "model": {"fcnet_hiddens": [8], "use_lstm": name == "R2D2"}}
    if name in ("BC", "MARWIL", "CQL"):
        config["input"] = str(logged / env.replace("v0", "v1"))
    with TRAINERS[name](config, env) as trainer:
        assert trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]
        saved = trainer.save(tmp_path)
        assert saved.endswith("checkpoint_000001")
        before = trainer.get_weights()["default_policy"]
        trainer.train()
        trainer.train()
        trainer.workers.local_worker().settle()
        after = trainer.get_weights()["default_policy"]
        assert any((before[n] != after[n]).any() for n in before)
        if name not in ("IMPALA", "APPO"):  # Their threads go on learning.
            np.testing.assert_equal(load_policy(saved).get_weights(), before)
            trainer.restore(saved)
            trainer.train()
            trainer.train()
            np.testing.assert_equal(trainer.get_weights()["default_policy"], after)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DDPPO", {"num_gpus_per_worker": 0, "rollout_fragment_length": 10, "num_sgd_iter": 1}),
        (
            "APEX",
            {
                "learning_starts": 50,
                "buffer_size": 999,
                "optimizer": {"num_replay_buffer_shards": 1},
            },
        ),
    ],
)
def test_the_trainers_that_need_actors(name, config, ray_cluster):
    with TRAINERS[name](SMALL | config | {"num_workers": 2}, "CartPole-v1") as trainer:
        assert trainer.train()["info"]["num_steps_trained"] > 0


def test_the_networks_have_rllibs_shapes():
    with ppo.PPOTrainer(SMALL | {"model": {"post_fcnet_hiddens": [7]}}, "Pendulum-v1") as trainer:
        found = shapes(trainer)
        assert (found["value.hidden.1"], found["policy.head"]) == ((256, 256), (2, 7))
    with dqn.DQNTrainer(SMALL | {"hiddens": [9], "num_atoms": 5}, "FrozenLake-v1") as trainer:
        found = shapes(trainer)
        assert (found["shared.hidden.0"], found["policy.stream.0"]) == ((256, 16), (9, 256))
    with ddpg.TD3Trainer(SMALL | {"critic_hiddens": [6]}, "Pendulum-v1") as trainer:
        found = shapes(trainer)
        assert (found["policy.head"], found["critics.1.head"]) == ((1, 300), (1, 6))
    with sac.SACTrainer(SMALL | {"Q_model": {"fcnet_hiddens": [5]}}, "Pendulum-v1") as trainer:
        found = shapes(trainer)
        assert (found["policy.head"], found["critics.0.head"]) == ((2, 256), (1, 5))


def test_convolutions_are_padded_as_rllibs_are():
    space = gymnasium.spaces.Box(0, 255, (42, 42, 2), np.uint8)
    policy = a3c.A3CTorchPolicy(space, gymnasium.spaces.Discrete(3), {})
    assert policy.get_weights()["policy.head.weight"].shape == (3, 256)
    assert policy.compute_single_action(space.sample())[0] in range(3)


def test_a_horizon_is_a_time_limit_and_a_soft_one_does_not_reset():
    for soft in (False, True):
        config = SMALL | {"horizon": 5, "soft_horizon": soft, "rollout_fragment_length": 10}
        with pg.PGTrainer(config, "Pendulum-v1") as trainer:
            batch = trainer.workers.local_worker().sample()
        assert np.flatnonzero(batch["truncateds"]).tolist() == [4, 9]
        assert not batch["terminateds"].any()
        assert np.array_equal(batch["new_obs"][4], batch["obs"][5]) == soft


def test_exploration_follows_its_config():
    rule = {"warmup_timesteps": 100, "epsilon_timesteps": 100, "final_epsilon": 0.5}
    with dqn.DQNTrainer(SMALL | {"exploration_config": rule}, "CartPole-v1") as trainer:
        policy, rates = trainer.get_policy(), []
        for step in (50, 150, 999):
            policy.on_global_var_update({"timestep": step})
            rates.append(policy.get_exploration_state()["cur_epsilon"])
    assert rates == [1.0, 0.75, 0.5]


def test_a_setting_that_is_changed_in_a_run_takes_effect():
    with pg.PGTrainer(SMALL, "CartPole-v1") as trainer:
        trainer.train()
        trainer.config["lr"] = 0.5
        assert (
            trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]["cur_lr"] == 0.5
        )
        trainer.reset_config({"horizon": 3})
        assert trainer.train()["hist_stats"]["episode_lengths"][-1] == 3


def test_a_retired_id_is_mapped_with_a_notice(said):
    assert set(SAME_TASK.values()) <= gymnasium.registry.keys()
    with pg.PGTrainer(SMALL, "Pendulum-v0") as trainer:
        assert trainer.workers.local_worker().env.unwrapped.spec.id == "Pendulum-v1"
    assert any("has retired Pendulum-v0" in notice for notice in said)


def test_every_name_of_every_path_is_there():
    assert all(look_up(path, name) is not None for path, names in NAMES.items() for name in names)


def test_the_layer_loads_neither_rllib_nor_tensorflow():
    source = """
    import sys
    from rollflow.rllib.agents.ppo import PPOTrainer
    from rollflow.rllib.models.tf.tf_modelv2 import TFModelV2
    from rollflow.rllib.utils.framework import try_import_tf

    try_import_tf()
    PPOTrainer({"framework": "torch", "num_workers": 0}, "CartPole-v1")
    print(sys.modules.keys() & {"ray.rllib", "tensorflow", "keras"})
    """
    assert run_python(source).strip() == "set()"
