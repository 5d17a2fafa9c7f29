import pytest
from gymnasium.vector import AutoresetMode

from rollflow import Callbacks, ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.envs import CountingEnv
from rollflow.sampling import observer
from tests.envs.test_episode_ends import counting
from tests.helpers import ZeroPolicy, assert_same, make_worker


class Diary(Callbacks):
    def on_episode_start(self, *, episode):
        episode.user_data["seen"] = [episode.last_obs.tolist()]

    def on_episode_step(self, *, worker, base_env, episode, **kwargs):
        episode.user_data["seen"].append(episode.last_observation_for().tolist())
        assert episode.last_info_for()["step"] == episode.last_reward == episode.length

    def on_episode_end(self, *, episode, env_index):
        number = episode.user_data["seen"][0][0]
        assert episode.user_data["seen"] == [[number, step] for step in range(env_index + 2)]
        assert episode.truncated and not episode.terminated
        episode.custom_metrics["reward"] = episode.total_reward

    def on_postprocess_trajectory(self, *, episode, postprocessed_batch):
        assert set(postprocessed_batch["eps_id"]) == {episode.episode_id}
        postprocessed_batch["rewards"] = -postprocessed_batch["rewards"]


@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_episode_callbacks_see_each_episode_whole(mode, batch_mode):
    worker = make_worker(
        counting(mode, True), ZeroPolicy, 5, 3, callbacks=Diary, batch_mode=batch_mode
    )
    for _ in range(4):
        assert (worker.sample()["rewards"] < 0).all()
    episodes = worker.take_episodes().latest
    assert len(episodes) > 15
    assert all(episode.custom_metrics == {"reward": episode.reward} for episode in episodes)
    assert len(worker._sampler.collector.observer.take_episodes()) == 3


class Everything(Callbacks):
    def on_episode_end(self, *, episode, env):
        episode.custom_metrics["steps_before_reset"] = env._step

    def on_sample_end(self, *, samples):
        samples["marked"] = samples["rewards"]

    def on_learn_on_batch(self, *, train_batch, result):
        result["marked"] = int(train_batch["marked"].max())

    def on_train_result(self, *, trainer, result):
        result["twice"] = 2 * result["training_iteration"]


@pytest.mark.parametrize("num_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_custom_metrics_reach_the_result_and_training_is_unchanged(num_workers, request):
    if num_workers:
        request.getfixturevalue("ray_cluster")
    config = {"env": CountingEnv, "train_batch_size": 64, "seed": 0, "num_workers": num_workers}
    with PPOTrainer(config | {"callbacks": Everything}) as watched, PPOTrainer(config) as plain:
        result, _ = watched.train(), plain.train()
        assert_same(watched.get_weights(), plain.get_weights())
    assert result["custom_metrics"] == {
        f"steps_before_reset_{k}": 3 for k in ("mean", "min", "max")
    }
    assert result["info"]["learner"]["default_policy"]["custom_metrics"] == {"marked": 3}
    assert result["twice"] == 2


def test_callbacks_that_nobody_set_follow_no_episode(monkeypatch):
    class OnlyResults(Callbacks):
        def on_train_result(self, **kwargs):
            pass

    monkeypatch.setattr(observer, "Episode", None)
    worker = make_worker(callbacks=OnlyResults)
    assert worker.sample().count == 64
    assert [name for name, hook in vars(worker.hooks).items() if callable(hook)] == [
        "train_result",
    ]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (type("Typo", (Callbacks,), {"on_episode_ended": print}), "Did you mean 'on_episode_end'"),
        (type("Typo", (Callbacks,), {"on_sample_end": lambda self, sample: 0}), "mean 'samples'"),
        ({"on_episode_end": print}, "subclass of rollflow.Callbacks"),
    ],
)
def test_a_callback_that_would_never_run_is_refused(callbacks, message):
    with pytest.raises(ConfigError, match=message):
        make_worker(callbacks=callbacks)


@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
def test_new_episodes_start_after_an_error_in_postprocessing(batch_mode):
    class FailsOnce(Callbacks):
        has_failed = False

        def on_sample_end(self):
            if not self.has_failed:
                self.has_failed = True
                raise RuntimeError("once")

    worker = make_worker(CountingEnv, ZeroPolicy, 2, 1, callbacks=FailsOnce, batch_mode=batch_mode)
    with pytest.raises(RuntimeError, match="once"):
        worker.sample()
    assert worker.sample()["obs"][:2, 1].tolist() == [0, 1]
