"""With the real RLlib. It is one file, since importing that takes seconds."""

import contextlib
import functools
import itertools

import gymnasium
import numpy as np
import pytest

from rollflow import ConfigError, MultiAgentBatch, SampleBatch, build_trainer
from rollflow.algorithms import PPOTrainer
from rollflow.batches import MultiAgentReplayBuffer
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    AverageGradients,
    ComputeAdvantages,
    ComputeGradients,
    ConcatBatches,
    MixInReplay,
    SelectExperiences,
    StandardizeFields,
    StoreToReplayBuffer,
    TrainingIntensity,
    TrainOneStep,
)
from rollflow.policies import A2CPolicy, PPOPolicy
from rollflow.policies.methods.dqn import DQNPolicy
from rollflow.policies.methods.impala import IMPALAPolicy
from rollflow.rllib import adapt_workers, from_rllib, to_rllib
from rollflow.testing import metrics_context, stand_in_workers
from rollflow.workers import WorkerSet
from tests.helpers import assert_same, flat, make_worker
from tests.rllib import plans

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def rllib():
    from ray.rllib.policy import sample_batch

    return sample_batch


def their_worker(algorithm="PPO", env=None, length=32, workers=0, **changes):
    from ray.rllib import RolloutWorker
    from ray.rllib.algorithms.registry import ALGORITHMS

    algorithm_class, config = ALGORITHMS[algorithm]()
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.env_runners(num_env_runners=workers, rollout_fragment_length=length)
    model = {"fcnet_hiddens": [32, 32], **changes.pop("model", {})}
    config.update_from_dict({"seed": 0, "num_gpus": 0, "lr": 1e-3, "model": model, **changes})
    return RolloutWorker(
        env_creator=env or (lambda _: gymnasium.make("CartPole-v1")),
        config=config,
        default_policy_class=algorithm_class.get_default_policy_class(config),
    )


def cartpoles(_=None):
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    return MultiAgentCartPole({"num_agents": 2})


def test_operators_take_rllibs_batch_and_leave_it_as_it_was(rllib):
    theirs = rllib.SampleBatch(rewards=[1.0, 3.0], infos=[{"a": 1}, {}], obs=np.ones((2, 3)))
    assert StandardizeFields(["rewards"])(theirs)["rewards"].tolist() == [-1, 1]
    concat = ConcatBatches(4)
    assert concat(theirs) == []
    [joined] = concat(theirs)
    assert joined["infos"].tolist() == [{"a": 1}, {}] * 2
    assert MixInReplay(1, 1)(theirs)[1]["rewards"].tolist() == [1, 3]
    assert TrainingIntensity(1).sampled(LocalIterator([theirs])).take(1)[0] is theirs
    buffer = MultiAgentReplayBuffer(learning_starts=0, replay_batch_size=50)
    assert StoreToReplayBuffer(local_buffer=buffer)(theirs) is theirs
    assert set(buffer.replay()["default_policy"]["rewards"]) == {1, 3}
    assert theirs["rewards"].tolist() == [1, 3]
    assert list(theirs) == ["rewards", "infos", "obs"]


def test_operators_take_rllibs_multi_agent_batch(rllib):
    rows = {"a": rllib.SampleBatch(rewards=[1, 2, 3]), "b": rllib.SampleBatch(rewards=[4])}
    theirs = rllib.MultiAgentBatch(rows, 3)
    assert list(SelectExperiences(["b"])(theirs).policy_batches) == ["b"]
    workers = stand_in_workers(policy_ids=["a", "b"])
    with metrics_context() as metrics:
        TrainOneStep(workers)(theirs)
    assert workers.foreach_policy(lambda policy, _: policy.learned[0].count) == [3, 1]
    assert metrics.counters["num_agent_steps_trained"] == 4
    assert MultiAgentBatch(rows, 3).agent_steps() == 4


@pytest.mark.parametrize("bulk", [False, True])
def test_compressed_observations_are_read(rllib, bulk):
    obs = np.arange(6.0).reshape(2, 3)
    theirs = rllib.SampleBatch(rewards=[0, 0], obs=obs.copy()).compress(bulk)
    assert_same(from_rllib(theirs)["obs"], obs)
    assert not isinstance(theirs["obs"][0], np.ndarray)


def test_returns_do_not_run_from_one_of_rllibs_agents_into_the_next(rllib):
    zeros = {name: np.zeros(4) for name in ("eps_id", "vf_preds", "next_vf_preds")}
    going = {name: np.zeros(4, bool) for name in ("terminateds", "truncateds")}
    theirs = rllib.SampleBatch(rewards=np.ones(4), agent_index=[0, 0, 1, 1], **zeros, **going)
    assert ComputeAdvantages(1.0)(theirs)["advantages"].tolist() == [2, 1, 2, 1]


def test_our_policy_learns_from_rllibs_samples_and_theirs_from_ours():
    ours, theirs = make_worker(), their_worker()
    _, info = TrainOneStep(WorkerSet(ours))(theirs.sample())
    assert np.isfinite(info["default_policy"]["learner_stats"]["total_loss"])
    converted = to_rllib(batch := ours.sample())
    assert_same(converted["new_obs"], batch["new_obs"])
    assert np.isfinite(theirs.learn_on_batch(converted)["default_policy"]["learner_stats"]["kl"])


def test_recurrent_states_come_back_as_they_went_in():
    theirs = their_worker(model={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 5}).sample()
    theirs = theirs.as_multi_agent()["default_policy"]
    back = to_rllib(from_rllib(theirs))
    for name in ("seq_lens", "state_in_0", "state_in_1", "obs"):
        assert_same(back[name], theirs[name])
    with pytest.raises(ValueError, match="within a sequence"):
        to_rllib(from_rllib(theirs)[1:])
    with pytest.raises(ValueError, match="padded"):
        from_rllib(theirs.right_zero_pad(5))


def test_rllibs_recurrent_policy_learns_from_whole_sequences_and_every_row():
    workers = adapt_workers(their_worker(model={"use_lstm": True, "max_seq_len": 5}, lr=0.0))
    policy, seen = workers.local_worker().get_policy().wrapped, []
    learn = policy.learn_on_batch
    policy.learn_on_batch = lambda batch: seen.append(batch.count) or learn(batch)
    _, info = TrainOneStep(workers, None, 2, 12)(workers.local_worker().sample())
    assert sum(seen) == 64 and len(seen) > 3
    assert info["default_policy"]["learner_stats"]["kl"] == pytest.approx(0, abs=1e-6)


def test_rllibs_gradients_are_copies_that_can_be_averaged():
    workers = adapt_workers(their_worker())
    first = ComputeGradients(workers)(workers.local_worker().sample())
    kept = first[0]["default_policy"][0].copy()
    second = ComputeGradients(workers)(workers.local_worker().sample())
    mean, count = AverageGradients()([first, second])
    expected = (kept + second[0]["default_policy"][0]) / 2
    np.testing.assert_allclose(mean["default_policy"][0], expected, rtol=1e-5)
    assert count == 64


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("", "MultiAgentCartPole"),
        (".rock_paper_scissors", "RockPaperScissors"),
        (".tic_tac_toe", "TicTacToe"),
        (".two_step_game", "TwoStepGame"),
    ],
)
def test_rllibs_multi_agent_envs_train_unchanged(module, name):
    env = f"ray.rllib.examples.envs.classes.multi_agent{module}:{name}"
    config = {"train_batch_size": 256, "num_envs_per_worker": 2, "num_sgd_iter": 1, "seed": 0}
    with PPOTrainer(config, env) as trainer:
        before, result = flat(trainer.get_policy().get_weights()), trainer.train()
        assert (flat(trainer.get_policy().get_weights()) != before).any()
    assert result["episodes_total"] > 0
    assert result["info"]["num_agent_steps_trained"] >= 250


def test_ppo_learns_rllibs_two_cartpoles():
    with PPOTrainer({"seed": 0}, cartpoles) as trainer:
        returns = [trainer.train()["episode_reward_mean"] for _ in range(5)]
    assert returns[-1] > 1.5 * returns[0]


PLANS = {
    "ppo": {"train_batch_size": 512, "num_sgd_iter": 4, "sgd_minibatch_size": 128},
    "a3c": {"timesteps_per_iteration": 512},
    "dqn": {
        "timesteps_per_iteration": 256,
        "train_batch_size": 32,
        "learning_starts": 64,
        "buffer_size": 5000,
        "target_network_update_freq": 128,
    },
    "impala": {"train_batch_size": 128, "timesteps_per_iteration": 512},
}
OUR_POLICIES = {"ppo": PPOPolicy, "a3c": A2CPolicy, "dqn": DQNPolicy, "impala": IMPALAPolicy}


def steps_to_reach(goal, results, most):
    ends = (r for r in results if r["episode_reward_mean"] >= goal or r["timesteps_total"] > most)
    return next(ends)["timesteps_total"]


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_in_the_old_style_learns_on_our_workers(name):
    length, envs = (4, 1) if name == "dqn" else (16, 4)
    sizes = {"rollout_fragment_length": length, "num_envs_per_worker": envs}
    trainer_class = build_trainer(
        name,
        default_policy=OUR_POLICIES[name],
        execution_plan=getattr(plans, name),
        default_config={**PLANS[name], **sizes, "metrics_num_episodes_for_smoothing": 20},
    )
    with trainer_class({"seed": 0}, "CartPole-v1") as trainer:
        assert steps_to_reach(50, iter(trainer.train, None), 60_000) <= 60_000


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("remote", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_same_plan_drives_rllibs_workers_and_policies(name, remote, request):
    if remote:
        request.getfixturevalue("ray_cluster")
    algorithm = {"a3c": "PPO"}.get(name, name.upper())  # RLlib has dropped A3C.
    workers = adapt_workers(their_worker(algorithm, workers=remote))
    with contextlib.ExitStack() as stack:
        stack.callback(workers.stop)
        before = flat(workers.local_worker().get_policy().get_weights())
        *_, result = getattr(plans, name)(workers, PLANS[name]).take(2)
        assert 8 < result["episode_reward_mean"] == result["policy_reward_mean"]["default_policy"]
        assert result["info"]["num_steps_trained"] > 0
        assert result["info"]["learner"]["default_policy"]["learner_stats"]
        assert result["num_healthy_workers"] == remote
        each = workers.foreach_policy(lambda policy, _: policy.wrapped.get_weights())
        assert [(flat(weights) != before).any() for weights in each] == [True] * (1 + remote)


@pytest.mark.learning
def test_rllibs_ppo_policy_learns_in_our_plan(ray_cluster):
    workers = adapt_workers(their_worker(length=256, vf_clip_param=1e6), num_workers=2)
    assert steps_to_reach(100, plans.ppo(workers, PLANS["ppo"]), 60_000) <= 60_000
    local, *remote = workers.foreach_policy(lambda policy, _: policy.get_weights())
    assert_same(remote, [local, local])
    workers.stop()


def test_rllibs_worker_trains_the_policies_that_its_config_names():
    mapping = functools.partial(lambda names, agent, *_, **__: names[agent], ["a", "b"])
    agents = {"policies": {"a", "b"}, "policy_mapping_fn": mapping, "policies_to_train": ["b"]}
    workers = adapt_workers(their_worker(env=cartpoles, **agents))
    before = workers.local_worker().get_weights()
    [result] = itertools.islice(plans.ppo(workers, PLANS["ppo"]), 1)
    after = workers.local_worker().get_weights()
    assert [(flat(after[name]) != flat(before[name])).any() for name in "ab"] == [False, True]
    assert sum(result["policy_reward_mean"].values()) == pytest.approx(
        result["episode_reward_mean"]
    )


def test_what_cannot_be_adapted_is_refused():
    with pytest.raises(ConfigError, match="one of RLlib's RolloutWorkers"):
        adapt_workers(make_worker())
    with pytest.raises(ConfigError, match="observation_filter"):
        adapt_workers(their_worker(observation_filter="MeanStdFilter"), num_workers=1)
    with pytest.raises(TypeError, match="Wanted a SampleBatch"):
        from_rllib({"obs": [1]})
    assert from_rllib(ours := SampleBatch(obs=[1])) is ours


def test_rllibs_vtrace_gets_whole_fragments_in_its_minibatches():
    workers = adapt_workers(their_worker("IMPALA", length=10))
    worker, seen = workers.local_worker(), []
    batch = SampleBatch.concat_samples([worker.sample() for _ in range(6)])
    batch["row"], learn = np.arange(60), worker.get_policy().wrapped.learn_on_batch
    worker.get_policy().wrapped.learn_on_batch = lambda b: seen.append(b["row"]) or learn(b)
    TrainOneStep(workers, sgd_minibatch_size=25)(batch)
    assert [len(rows) for rows in seen] == [30, 20, 10]
    assert (np.concatenate(seen).reshape(6, 10) % 10 == np.arange(10)).all()
    with pytest.raises(ValueError, match="whole fragments of 10"):
        TrainOneStep(workers)(batch[:55])
