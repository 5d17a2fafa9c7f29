"""Models, policies, callbacks, environments and trainers that are written as for RLlib 1.x."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from rollflow.rllib.agents import Trainer, dqn, pg, ppo, with_common_config
from rollflow.rllib.agents.callbacks import DefaultCallbacks, MultiCallbacks
from rollflow.rllib.agents.trainer_template import build_trainer
from rollflow.rllib.env.multi_agent_env import make_multi_agent
from rollflow.rllib.evaluation.postprocessing import compute_advantages
from rollflow.rllib.execution import (
    MultiAgentReplayBuffer,
    ParallelRollouts,
    StandardMetricsReporting,
    TrainOneStep,
    synchronous_parallel_sample,
    train_one_step,
)
from rollflow.rllib.models.modelv2 import restore_original_dimensions
from rollflow.rllib.models.preprocessors import get_preprocessor
from rollflow.rllib.models.tf.fcnet import FullyConnectedNetwork as KerasFC
from rollflow.rllib.models.tf.recurrent_net import RecurrentNetwork as KerasRecurrent
from rollflow.rllib.models.tf.tf_modelv2 import TFModelV2
from rollflow.rllib.models.torch.fcnet import FullyConnectedNetwork as TorchFC
from rollflow.rllib.models.torch.torch_modelv2 import TorchModelV2
from rollflow.rllib.models.torch.visionnet import VisionNetwork
from rollflow.rllib.policy.policy_template import build_policy_class
from rollflow.rllib.policy.sample_batch import SampleBatch
from rollflow.rllib.policy.torch_policy import EntropyCoeffSchedule
from rollflow.rllib.policy.view_requirement import ViewRequirement
from rollflow.rllib.utils.framework import try_import_tf
from rollflow.rllib.utils.spaces.repeated import Repeated
from torch import nn

from rollflow import ConfigError, load_policy
from rollflow.policies import export_onnx
from rollflow.rllib import Policy, RolloutWorker
from tests.rllib.test_configs import SMALL

_, tf, _ = try_import_tf()
BRIEF = SMALL | {"train_batch_size": 40, "sgd_minibatch_size": 20, "num_sgd_iter": 2}
BRIEF |= {"model": {"fcnet_hiddens": [8], "max_seq_len": 4}}


def with_model(model, **settings):
    return BRIEF | {"model": BRIEF["model"] | {"custom_model": model} | settings}


def stats(result, name="default_policy"):
    return result["info"]["learner"][name]["learner_stats"]


class Counting:
    """Gym's old interface, with nested observations."""

    observation_space = Dict({"step": Discrete(6), "seen": Box(0, 9, (2, 1))})
    action_space = Discrete(2)

    def __init__(self, config):
        self.context, self.task = config, 0

    def reset(self):
        self.step_number = -1
        return self.step(0)[0]

    def step(self, action):
        number = self.step_number = self.step_number + 1
        return {"step": number, "seen": [[number], [9]]}, float(action), number == 5, {"n": number}

    def get_task(self):
        return self.task

    def set_task(self, task):
        self.task = task


class Nested:
    def forward(self, input_dict, state, seq_lens):
        obs = input_dict["obs"]
        assert (obs["seen"].shape[1:], obs["step"].shape[1:]) == ((2, 1), (6,))
        return self.inner(input_dict, state, seq_lens)

    def value_function(self):
        return self.inner.value_function()


class TorchNested(Nested, TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        assert obs_space.shape == (8,) and obs_space.original_space["step"].n == 6
        self.inner = TorchFC(obs_space, action_space, num_outputs, model_config, name)
        self.num_outputs = self.inner.num_outputs


class KerasNested(Nested, TFModelV2):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.inner = KerasFC(*arguments)


class KerasMemory(KerasRecurrent):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gru = tf.keras.layers.GRU(3, return_sequences=True, return_state=True)
        self.head = tf.keras.layers.Dense(self.num_outputs + 1)

    def get_initial_state(self):
        return [np.zeros(3, np.float32)]

    def forward_rnn(self, inputs, state, seq_lens):
        x, after = self.gru(
            inputs, mask=tf.sequence_mask(seq_lens, inputs.shape[1]), initial_state=state
        )
        self.both = self.head(x)
        return self.both[..., 1:], [after]

    def value_function(self):
        return tf.reshape(self.both[..., 0], [-1])


@pytest.mark.parametrize(
    ("trainer_class", "config"),
    [
        (ppo.PPOTrainer, with_model(TorchNested)),
        (ppo.PPOTrainer, with_model(TorchNested, use_lstm=True, lstm_use_prev_action=True)),
        (ppo.PPOTrainer, with_model(KerasNested) | {"framework": "tf"}),
        (ppo.PPOTrainer, with_model(KerasMemory) | {"framework": "tf"}),
        (dqn.DQNTrainer, SMALL | {"model": {"custom_model": TorchNested}, "learning_starts": 8}),
        (
            dqn.DQNTrainer,
            SMALL
            | {"model": {"custom_model": KerasNested}, "learning_starts": 8, "framework": "tf"},
        ),
    ],
)
def test_a_users_model_trains_and_loads(trainer_class, config, tmp_path):
    with trainer_class(config, Counting) as trainer:
        before = trainer.get_policy().get_weights()
        trainer.train()
        after, state = trainer.get_policy().get_weights(), trainer.get_policy().get_initial_state()
        assert np.mean([(before[name] != after[name]).any() for name in before]) > 0.3
        assert len(trainer.compute_single_action(Counting({}).reset(), state, full_fetch=True)) == 3
        loaded = load_policy(trainer.save(tmp_path), trust=True)
    np.testing.assert_equal(loaded.get_weights(), after)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "framework"), [(None, "tf"), (KerasNested, "tf"), (TorchNested, "torch")]
)
def test_a_policy_exports_with_its_flat_observations(model, framework, tmp_path):
    with ppo.PPOTrainer(with_model(model) | {"framework": framework}, Counting) as trainer:
        export_onnx(policy := trainer.get_policy(), tmp_path / "p.onnx")
    obs = np.random.default_rng(0).random((3, 8), np.float32)
    [values] = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(["values"], {"obs": obs})
    np.testing.assert_allclose(values, policy.compute_values(obs), 1e-4, 1e-6)


def test_flattening_is_undone():
    item = Dict({"kind": Discrete(3), "at": Box(0, 9, (2,))})
    space = Dict({"items": Repeated(item, 3), "level": Discrete(2, start=5)})
    preprocessor = get_preprocessor(space)(space)
    row = preprocessor.transform({"items": [{"kind": 2, "at": [4, 5]}], "level": 6})
    assert row.tolist() == [1, 4, 5, 0, 0, 1, *[0] * 10, 0, 1]
    restored = restore_original_dimensions(row[None], preprocessor.observation_space, np)
    np.testing.assert_equal(restored["items"].unbatch_all(), [[{"at": [4, 5], "kind": [0, 0, 1]}]])
    with pytest.raises(ConfigError, match="7 is outside"):
        preprocessor.transform({"items": [], "level": 7})


def test_a_vision_network_gives_outputs_and_values():
    model = VisionNetwork(Box(0, 1, (10, 10, 2)), Discrete(3), 3, {}, "eyes")
    assert model({"obs": torch.zeros(4, 10, 10, 2)})[0].shape == (4, 3)
    assert model.value_function().shape == (4,)


def test_views_of_earlier_steps_stay_within_the_episode():
    class Stacking(TorchNested):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.view_requirements["frames"] = ViewRequirement("obs", shift="-2:0")
            self.view_requirements["earned"] = ViewRequirement("rewards", shift=-1)

        def forward(self, input_dict, state, seq_lens):
            return self.inner({"obs": input_dict["frames"].sum(1) + input_dict["earned"][:, None]})

    with ppo.PPOTrainer(with_model(Stacking), Counting) as trainer:
        batch = trainer.workers.local_worker().sample()
        assert batch["frames"][4:8, :, 0].tolist() == [[2, 3, 4], [0, 0, 0], [0, 0, 1], [0, 1, 2]]
        assert batch["earned"][3:7].tolist() == [*batch["rewards"][2:4], 0, batch["rewards"][5]]
        assert stats(trainer.train())["kl"] < 0.01


def test_a_policy_of_functions_gets_rllibs_columns_and_mixins():
    def postprocess(policy, batch, others=None, episode=None):
        assert batch[SampleBatch.T].tolist() == [info["n"] - 1 for info in batch["infos"]]
        return compute_advantages(batch, 0.0, 0.5, use_gae=False, use_critic=False)

    def loss(policy, model, dist_class, batch):
        distribution = dist_class(model.from_batch(batch)[0], model)
        model.tower_stats["bonus"] = policy.entropy_coeff * distribution.entropy().mean()
        return [-(distribution.logp(batch["actions"]) * batch["advantages"]).mean()]

    policy_class = build_policy_class(
        "Mine",
        "torch",
        loss_fn=loss,
        postprocess_fn=postprocess,
        stats_fn=lambda policy, batch: {"bonus": policy.get_tower_stats("bonus")[0]},
        before_loss_init=lambda policy, *_: EntropyCoeffSchedule.__init__(policy, 2.0, None),
        mixins=[EntropyCoeffSchedule],
    )
    faster = policy_class.with_updates(
        optimizer_fn=lambda p, c: torch.optim.SGD(p.model.parameters(), 1)
    )

    def plan(workers, config):
        assert config["multiagent"]["replay_mode"] == "independent"
        steps = ParallelRollouts(workers).for_each(TrainOneStep(workers))
        return StandardMetricsReporting(steps, workers, config)

    trainer_class = build_trainer("Mine", default_policy=faster, execution_plan=plan)
    with trainer_class(SMALL | {"rollout_fragment_length": 42}, Counting) as trainer:
        assert stats(trainer.train())["bonus"] == pytest.approx(2 * np.log(2), abs=1e-3)
    with pytest.raises(ConfigError, match="Override compute_actions"):
        policy_class.with_updates(action_sampler_fn=print)


def test_advantages_of_a_trajectory():
    batch = SampleBatch(rewards=np.float32([1, 2]), vf_preds=np.float32([1, 4]), dones=[False] * 2)
    compute_advantages(batch, 8.0, gamma=0.5, lambda_=0.5)
    assert (batch["advantages"].tolist(), batch["value_targets"].tolist()) == ([2.5, 2], [3.5, 6])


def test_a_policy_with_no_model_gets_flat_observations():
    class Copying(Policy):
        def compute_actions(self, obs_batch, state_batches=None, **kwargs):
            return [int(obs[0]) % 2 for obs in obs_batch], [], {}

    worker = RolloutWorker(env_creator=Counting, policy_spec=Copying, rollout_fragment_length=6)
    assert worker.sample()["actions"].tolist() == [0, 1, 0, 1, 0, 0]


class Noting(DefaultCallbacks):
    def on_sub_environment_created(self, *, sub_environment, env_context, **kwargs):
        sub_environment.index = env_context.vector_index

    def on_episode_step(self, *, base_env, episode, env_index):
        assert base_env.get_sub_environments()[env_index].index == episode.env_id
        episode.hist_data.setdefault("n", []).append(episode.last_info_for()["n"])
        episode.user_data["before"] = episode.prev_action_for() is not None

    def on_episode_end(self, *, episode, **kwargs):
        episode.custom_metrics |= {"listed": [1, 3], "before": episode.user_data["before"]}

    def on_train_result(self, *, trainer, result, **kwargs):
        result["noted"] = True


def test_callbacks_get_their_arguments_and_tasks_are_set():
    config = SMALL | {"callbacks": MultiCallbacks([Noting]), "num_envs_per_worker": 2}
    config |= {
        "rollout_fragment_length": 100,
        "env_task_fn": lambda result, env, ctx: ctx.vector_index,
    }
    with pg.PGTrainer(config | {"_disable_preprocessor_api": False}, Counting) as trainer:
        result = trainer.train()
        assert trainer.workers.foreach_env(lambda env: env.task) == [[0, 1]]
    assert result["noted"] and result["hist_stats"]["n"][:6] == [1, 2, 3, 4, 5, 1]
    assert (result["custom_metrics"]["listed_mean"], result["custom_metrics"]["before_min"]) == (
        2,
        1,
    )


def test_a_loop_over_two_algorithms_saves_its_buffer(tmp_path):
    class Both(Trainer):
        @classmethod
        def get_default_config(cls):
            return with_common_config({"replayed": 16})

        def setup(self, config):
            super().setup(config)
            self.local_replay_buffer = MultiAgentReplayBuffer(1, 0, 999, self.config["replayed"])

        def training_iteration(self):
            batch = synchronous_parallel_sample(self.workers)
            self._counters["num_steps_sampled"] += batch.count
            self.local_replay_buffer.add_batch(batch)
            replayed = self.local_replay_buffer.replay()
            assert replayed.policy_batches["q"]["n_steps"].max() == 3
            return train_one_step(self, batch, ["pg"]) | train_one_step(self, replayed, ["q"])

    policies = {
        "pg": (pg.PGTorchPolicy, None, None, {}),
        "q": (dqn.DQNTorchPolicy, None, None, {"n_step": 3}),
    }
    agents = {"policies": policies, "policy_mapping_fn": lambda agent, **_: ["pg", "q"][agent]}
    config = SMALL | {"multiagent": agents, "env_config": {"num_agents": 2}, "horizon": 9}
    with Both(config, make_multi_agent(Counting)) as trainer:
        result, saved = trainer.train(), trainer.save(tmp_path)
        assert (result["timesteps_total"], result["info"]["learner"].keys()) == (200, {"pg", "q"})
        trainer.train()
        trainer.restore(saved)
        assert len(trainer.local_replay_buffer) == 400


def test_a_subclass_can_call_the_stock_iteration_and_evaluate_in_its_own_way():
    class Twice(pg.PGTrainer):
        def training_iteration(self):
            super().training_iteration()
            return super().training_iteration()

    def evaluate(trainer, workers):
        return {"steps": workers.local_worker().sample().count}

    config = SMALL | {"evaluation_interval": 1, "custom_eval_function": evaluate}
    with Twice(
        config | {"evaluation_config": {"horizon": 7}}, lambda _: gymnasium.make("Pendulum-v1")
    ) as t:
        result = t.train()
    assert (result["timesteps_total"], result["evaluation"]["steps"]) == (400, 7)
    assert "policy_loss" in stats(result)


@pytest.mark.slow
def test_evaluation_workers_take_a_config_of_rllibs():
    from rollflow.rllib.agents.pg import PGTrainer

    config = {"framework": "torch", "evaluation_num_workers": 1, "evaluation_duration": 3}
    with PGTrainer(config, "CartPole-v1") as trainer:
        assert trainer.evaluate()["evaluation"]["episodes_this_iter"] == 3


def test_turns_may_be_fractions():
    from rollflow.rllib.execution.concurrency_ops import Concurrently

    from rollflow.dataflow import LocalIterator

    branches = [LocalIterator(iter("a" * 99)), LocalIterator(iter("b" * 99))]
    assert "".join(Concurrently(branches, round_robin_weights=[1, 1.5]).take(10)) == "aabbbaabbb"


def test_a_hook_that_would_never_be_called_is_refused_and_found(tmp_path):
    from rollflow.rllib.agents.ppo import PPOTorchPolicy, PPOTrainer

    from rollflow.rllib.check import check_path

    for base, name in ((PPOTrainer, "__getstate__"), (PPOTorchPolicy, "extra_grad_process")):
        with pytest.raises(ValueError, match=f"{name} would never be called"):
            type(base)("Mine", (base,), {name: lambda self: {}})
        (tmp_path / "a.py").write_text(f"class Mine({base.__name__}):\n    def {name}(self): ...")
        assert [finding.line for finding in check_path(tmp_path)] == [2]
    with pytest.raises(AttributeError, match="Use save and restore"):
        _ = object.__new__(PPOTrainer).restore_from_object


def test_an_override_of_compute_actions_from_input_dict_chooses_the_sampled_actions():
    from rollflow.rllib.agents.ppo import PPOTorchPolicy
    from rollflow.rllib.evaluation import RolloutWorker

    class AlwaysRight(PPOTorchPolicy):
        def compute_actions_from_input_dict(self, *given, **more):
            actions, state, extras = super().compute_actions_from_input_dict(*given, **more)
            return 0 * actions + 1, state, extras

    worker = RolloutWorker(env_creator="CartPole-v1", policy_spec=AlwaysRight)
    assert worker.sample()["actions"].all()


def test_an_episode_knows_raw_observations_and_the_step_before_also_in_evaluation():
    from rollflow.rllib.agents import DefaultCallbacks
    from rollflow.rllib.agents.dqn import DQNTrainer

    class Notes(DefaultCallbacks):
        def on_episode_end(self, *, episode, **_):
            raw, flat = episode.last_raw_obs_for(), episode.last_observation_for()
            episode.hist_data["agree"] = [flat[raw] == 1 and episode.prev_action_for() in range(4)]
            episode.custom_metrics["list"] = [1, 3]

    config = {"framework": "torch", "callbacks": Notes, "horizon": 5, "evaluation_interval": 2}
    config |= {"timesteps_per_iteration": 20, "min_time_s_per_reporting": 0, "learning_starts": 1}
    with DQNTrainer(config, "FrozenLake-v1") as trainer:
        trainer.train()
        result = trainer.train()
        assert trainer.compute_single_action(0, full_fetch=True)[2]["q_values"].shape == (4,)
    for part in (result, result["evaluation"]):
        assert set(part["hist_stats"]["agree"]) == {True}
        assert part["custom_metrics"]["list_mean"] == 2


def test_agents_end_one_by_one_and_a_heuristic_is_restored(tmp_path):
    from rollflow.rllib.agents import DefaultCallbacks
    from rollflow.rllib.agents.ppo import PPOTrainer
    from rollflow.rllib.env.multi_agent_env import make_multi_agent
    from rollflow.rllib.policy.policy import Policy, PolicySpec

    class Left(Policy):
        def compute_actions(self, obs_batch, *_, **__):
            return [0] * len(obs_batch), [], {}

        def get_weights(self):
            pass

    class Notes(DefaultCallbacks):
        def on_episode_step(self, *, episode, **_):
            episode.custom_metrics["alone"] = episode.custom_metrics.get("alone", 0) + (
                episode.last_done_for(0) != episode.last_done_for(1)
            )

    agents = {"policies": {"0": PolicySpec(), "1": PolicySpec(Left)}, "policy_mapping_fn": str}
    config = {"framework": "torch", "num_workers": 0, "train_batch_size": 200, "num_sgd_iter": 1}
    config |= {"multiagent": agents, "env_config": {"num_agents": 2}, "callbacks": Notes, "seed": 0}
    with PPOTrainer(config, make_multi_agent("CartPole-v1")) as trainer:
        result = trainer.train()
        trainer.restore(trainer.save(tmp_path))
    assert result["custom_metrics"]["alone_mean"] > 1
    assert result["info"]["learner"]["0"]["learner_stats"]["entropy_coeff"] == 0
