import gc
import json
import weakref

import numpy as np
import pytest
import ray

from rollflow import CheckpointError, ConfigError, load_policy
from rollflow.algorithms import A3CTrainer, APPOTrainer, DQNTrainer, PPOTrainer
from rollflow.execution import WinRates
from rollflow.policies import RandomPolicy
from rollflow.workers import AgainstOpponents, Callbacks
from tests.helpers import FRAMEWORKS, ROOT, assert_same, run_python
from tests.leagues import CONFIG, League

TEAMS = [["a"], ["b"]]


def against(name):
    return lambda agent_id: "main" if agent_id == "a" else name


def played(trainer):
    """The policies with rows in each worker's second fragment from now."""
    trainer.workers.sample()
    return [sorted(batch.policy_batches) for batch in trainer.workers.sample()]


def all_weights(trainer):
    return trainer.get_weights(trainer.workers.policy_ids())


@pytest.fixture
def trainer():
    with PPOTrainer(CONFIG) as trainer:
        trainer.train()
        yield trainer


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_snapshot_keeps_its_weights_and_its_filter(framework):
    with PPOTrainer(CONFIG | {"framework": framework}) as trainer:
        trainer.train()
        then = trainer.get_policy("main").get_weights()
        trainer.add_policy("old", policy="main", frozen=True, policy_mapping_fn=against("old"))
        for _ in range(3):
            result = trainer.train()
        assert list(result["info"]["learner"]) == ["main"]
        assert np.isfinite(result["policy_reward_mean"]["old"])
        assert_same(trainer.get_policy("old").get_weights(), then)
        assert (
            trainer.get_policy("main").get_weights()["normalizer.obs.rows"]
            > then["normalizer.obs.rows"]
        )


def test_a_snapshot_keeps_its_rate_of_exploration():
    config = {key: CONFIG[key] for key in ("env", "multiagent", "compile")}
    with DQNTrainer(
        config | {"epsilon_timesteps": 5000, "learning_starts": 32, "timesteps_per_iteration": 100}
    ) as trainer:
        trainer.train()
        then = trainer.add_policy(
            "old", policy="main", frozen=True, policy_mapping_fn=against("old")
        ).epsilon
        trainer.train()
        assert trainer.get_policy("main").epsilon < then == trainer.get_policy("old").epsilon < 1


def test_a_snapshot_is_in_memory_only_while_it_plays(trainer):
    trainer.add_policy("old", policy="main", frozen=True, policy_mapping_fn=against("old"))
    assert played(trainer) == [["main", "old"]]
    loaded = weakref.ref(trainer.workers.local_worker().policy_map["old"])
    trainer.set_policy_mapping_fn(against("main"))
    assert played(trainer) == [["main"]]
    gc.collect()
    assert loaded() is None


def test_a_removed_policy_ends_the_episodes_that_it_is_in(trainer):
    trainer.add_policy("dice", RandomPolicy, policy_mapping_fn=against("dice"))
    trainer.train()
    trainer.remove_policy("dice", policy_mapping_fn=against("main"))
    assert trainer.workers.policy_ids() == ["main"]
    [batch] = trainer.workers.sample()
    assert batch.policy_batches["dice"]["dones"].sum() == 4
    assert played(trainer) == [["main"]]
    assert not trainer.workers.local_worker().policy_map.has("dice")


def test_an_id_can_be_used_again_in_the_middle_of_an_episode(trainer):
    for _ in range(3):
        trainer.add_policy("old", policy="main", frozen=True, policy_mapping_fn=against("old"))
        then = trainer.get_policy("main").weights_version
        trainer.workers.sample()
        assert set(trainer.workers.sample()[0].policy_batches["old"]["weights_version"]) == {then}
        trainer.train()
        trainer.remove_policy("old")


def test_an_added_policy_is_trained_only_once_it_is_listed(trainer):
    rival = trainer.add_policy("rival", config={"lr": 0.5}, policy_mapping_fn=against("rival"))
    first = rival.get_weights()
    trainer.train()
    assert_same(rival.get_weights(), first)
    trainer.set_policies_to_train(["rival"])
    main = trainer.get_weights(["main"])
    assert trainer.train()["info"]["learner"]["rival"]["learner_stats"]["cur_lr"] == 0.5
    assert_same(trainer.get_weights(["main"]), main)
    assert (rival.get_weights()["policy.head.weight"] != first["policy.head.weight"]).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.add_policy("main"), "no other has"),
        (lambda t: t.add_policy("old"), "no other has"),
        (lambda t: t.add_policy(3), "a string"),
        (lambda t: t.add_policy("x", config={"lrr": 1}), "Did you mean 'lr'"),
        (lambda t: t.add_policy("x", policy="mian"), "Did you mean 'main'"),
        (lambda t: t.add_policy("x", RandomPolicy, policy="main"), "Leave those out"),
        (lambda t: t.add_policy("x", policies_to_train=["y"]), "Unknown policy 'y'"),
        (lambda t: t.add_policy("x", policy_mapping_fn=3), "must be a function"),
        (lambda t: t.set_policies_to_train(["old"]), "frozen"),
        (lambda t: t.set_policies_to_train("main"), "main"),
        (lambda t: t.set_weights({"old": t.get_weights()["main"]}), "frozen"),
        (lambda t: t.remove_policy("main"), "cannot be removed"),
        (lambda t: t.remove_policy("new"), "Unknown policy"),
    ],
)
def test_a_change_that_is_refused_changes_nothing(trainer, change, message):
    trainer.add_policy("old", policy="main", frozen=True, policy_mapping_fn=against("old"))
    with pytest.raises(ConfigError, match=message):
        change(trainer)
    assert trainer.workers.policy_ids() == ["main", "old"]
    assert played(trainer) == [["main", "old"]]
    assert list(trainer.train()["info"]["learner"]) == ["main"]


def test_what_could_never_work_is_refused():
    with (
        PPOTrainer({"env": "CartPole-v1"}) as trainer,
        pytest.raises(ConfigError, match="one agent"),
    ):
        trainer.add_policy("other")
    with (
        DQNTrainer({"env": CONFIG["env"]}) as trainer,
        pytest.raises(ConfigError, match="replay buffer"),
    ):
        trainer.add_policy("other", policies_to_train=["other"])


def test_a_checkpoint_brings_back_the_league_as_it_stood(trainer, tmp_path):
    trainer.add_policy("old", policy="main", frozen=True)
    trainer.add_policy("copy", policy="main", config={"lr": 0.25})
    trainer.add_policy(
        "new", config={"lr": 0.5}, policy_mapping_fn=against("new"), policies_to_train=["new"]
    )
    trainer.train()
    trainer.save(tmp_path)
    then = all_weights(trainer)
    trainer.train()
    later = all_weights(trainer)
    trainer.remove_policy("old")
    trainer.remove_policy("main", policy_mapping_fn=lambda agent_id: "new")
    trainer.add_policy("newer")
    with PPOTrainer(CONFIG) as other:
        for one in (trainer, other):
            one.restore(tmp_path)
            assert one.workers.policy_ids() == ["main", "copy", "new", "old"]
            assert one.get_policy("copy").hyper.value("lr") == 0.25
            assert_same(all_weights(one), then)
            one.train()
            assert_same(all_weights(one), later)
    assert_same(load_policy(tmp_path, "old").get_weights(), then["old"])


def test_a_checkpoint_opens_in_a_trainer_with_one_more_policy(trainer, tmp_path, said):
    trainer.save(tmp_path / "one")
    more = {"policies": ["main", "extra"], "policy_mapping_fn": against("extra")}
    with PPOTrainer(CONFIG | {"multiagent": more}) as other:
        extra = other.get_weights(["extra"])
        other.restore(tmp_path / "one")
        assert_same(other.get_weights(), trainer.get_weights() | extra)
        assert any("no policy 'extra'" in notice for notice in said)
        other.train()
        other.save(tmp_path / "two")
    with pytest.raises(CheckpointError, match="extra"):
        trainer.restore(tmp_path / "two")


def test_a_new_config_keeps_the_league_but_for_what_it_sets(trainer):
    new = trainer.add_policy("new")
    trainer.add_policy("old", policy="main", frozen=True, policy_mapping_fn=against("old"))
    before = all_weights(trainer)
    trainer.reset_config({"lr": 0.125})
    assert_same(all_weights(trainer), before)
    assert trainer.get_policy("new") is new
    assert new.hyper.value("lr") == 0.125
    assert played(trainer) == [["main", "old"]]
    trainer.reset_config({"multiagent": {"policy_mapping_fn": against("main")}})
    assert played(trainer) == [["main"]]
    trainer.workers.local_worker().policy_mapping_fn = against("new")
    trainer.train()
    assert trainer.workers.local_worker().league.policy_mapping_fn("b") == "new"


def test_evaluation_plays_the_present_league(trainer):
    trainer.add_policy("old", policy="main", frozen=True)
    assert "old" not in trainer.evaluate(2)["evaluation"]["policy_reward_mean"]
    trainer.set_policy_mapping_fn(against("old"))
    assert np.isfinite(trainer.evaluate(2)["evaluation"]["policy_reward_mean"]["old"])


def test_the_command_evaluates_a_saved_league(tmp_path):
    with League(CONFIG) as trainer:
        trainer.train()
        trainer.save(tmp_path)
        rivals = set(trainer.workers.local_worker().policy_mapping_fn.opponents)
    source = "import rollflow.cli; rollflow.cli.main()"
    means = json.loads(run_python(source, "evaluate", tmp_path, "--trust", "tests.leagues"))[
        "policy_reward_mean"
    ]
    assert {name for name, mean in means.items() if mean is not None} - rivals == {"main"}


@pytest.mark.parametrize("stop", [1, 5, 6, 7])
def test_a_league_that_grows_and_shrinks_resumes_exactly(stop, tmp_path):
    with League(CONFIG) as whole, League(CONFIG) as resumed:
        for _ in range(stop):
            whole.train()
        whole.save(tmp_path)
        expected = [whole.train()["league"] for _ in range(4)]
        resumed.restore(tmp_path)
        assert [resumed.train()["league"] for _ in range(4)] == expected
        assert_same(all_weights(resumed), all_weights(whole))


class AddsARival(Callbacks):
    def on_train_result(self, *, trainer, result):
        if trainer.iteration == 1:
            state = trainer.get_policy("main").get_state()
            trainer.add_policy("rival", policy_state=state, policies_to_train=["main", "rival"])
            trainer.add_policy("old", policy="main", frozen=True)
            trainer.set_policy_mapping_fn(AgainstOpponents("main", ["rival", "old"], TEAMS))


@pytest.mark.slow
def test_every_worker_follows_the_league_also_one_that_comes_back(ray_cluster):
    config = CONFIG | {"num_workers": 2, "recreate_failed_workers": True, "callbacks": AddsARival}
    with PPOTrainer(config | {"evaluation_num_workers": 1}) as trainer:
        for _ in range(3):
            trainer.train()
        ray.kill(trainer.workers.remote_workers()[0], no_restart=False)
        trainer.train()
        trainer.workers.await_healthy()
        each = trainer.workers.foreach_worker(lambda w: w.get_weights(["main", "rival", "old"]))
        assert_same(each[1:], each[:1] * 2)
        seen = [{name for _ in range(3) for name in played(trainer)[n]} for n in range(2)]
        assert seen == [{"main", "rival", "old"}] * 2
        assert np.isfinite(trainer.evaluate(20)["evaluation"]["policy_reward_mean"]["old"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer_class", "more"), [(APPOTrainer, {"num_aggregation_workers": 1}), (A3CTrainer, {})]
)
def test_an_asynchronous_plan_trains_an_added_policy_and_goes_on_without_it(
    trainer_class, more, ray_cluster
):
    config = {key: CONFIG[key] for key in ("env", "multiagent", "compile", "observation_filter")}
    config |= {"num_workers": 1, "timesteps_per_iteration": 2048, "callbacks": AddsARival, **more}
    with trainer_class(config) as trainer:
        for _ in range(4):
            result = trainer.train()
        assert "rival" in result["info"]["learner"]
        trainer.remove_policy("rival")
        assert trainer.train()["timesteps_total"] > result["timesteps_total"]
        assert trainer.workers.foreach_worker(lambda w: list(w.policy_map)) == [["main"]] * 2


@pytest.mark.slow
def test_the_example_resumes_in_a_new_process_with_the_same_weights_and_table(tmp_path):
    source = """
    import hashlib, json, sys
    from league import CONFIG, LeagueTrainer

    with LeagueTrainer(CONFIG | {"seed": 0, "num_workers": 2}) as trainer:
        if sys.argv[1] == "resume":
            trainer.restore("middle")
        while trainer.iteration < int(sys.argv[2]):
            league = trainer.train()["league"]
            if trainer.iteration == int(sys.argv[2]) // 2:
                trainer.save("middle")
        each = trainer.get_weights(trainer.workers.policy_ids())
    data = b"".join(w[name].tobytes() for w in each.values() for name in sorted(w))
    print(json.dumps([league, hashlib.sha256(data).hexdigest()]))
    """
    runs = [
        run_python(source, how, 20, cwd=tmp_path, PYTHONPATH=ROOT / "examples")
        for how in ("new", "resume")
    ]
    whole, resumed = (json.loads(output.splitlines()[-1]) for output in runs)
    assert whole[0]["size"] > 3
    assert resumed == whole


def test_the_rllib_layer_adds_and_removes_policies(tmp_path):
    from rollflow.rllib.agents.pg import PGTrainer

    config = {"framework": "torch", "multiagent": {"policies": ["main"]}, "env": CONFIG["env"]}
    with PGTrainer(config) as trainer, PGTrainer(config) as other:
        main = trainer.get_policy("main")
        new = trainer.add_policy(
            "v1", type(main), policy_mapping_fn=against("v1"), policies_to_train=["main"]
        )
        new.set_state(main.get_state())
        trainer.add_policy("v2", policy="main", frozen=True)
        assert np.isfinite(trainer.train()["policy_reward_mean"]["v1"])
        trainer.workers.foreach_worker(lambda worker: worker.set_policy_mapping_fn(against("v2")))
        trainer.remove_policy("v1")
        other.restore(trainer.save(tmp_path))
        assert other.workers.policy_ids() == ["main", "v2"]
        assert np.isfinite(other.train()["policy_reward_mean"]["v2"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.set_policy_mapping_fn(AgainstOpponents("main", ["mian"], TEAMS)), "'mian'"),
        (lambda t: AgainstOpponents("main", "main", TEAMS), "must be a list"),
        (lambda t: t.add_policy("x", config={"init_checkpoint": "run"}), "load_weights"),
        (lambda t: t.add_policy("x", RandomPolicy, policies_to_train=["x"]), "cannot learn"),
        (
            lambda t: t.add_policy(
                "x", policy="main", config={"model": {"fcnet_activation": "elu"}}
            ),
            "compute something else",
        ),
    ],
)
def test_a_change_that_would_be_silently_wrong_is_refused(trainer, change, cause):
    with pytest.raises(ConfigError, match=cause):
        change(trainer)
    assert trainer.workers.policy_ids() == ["main"]


def test_a_copy_of_a_snapshot_follows_the_config_and_reports_only_while_it_is_trained(trainer):
    trainer.add_policy("old", policy="main", frozen=True)
    both = {"policy_mapping_fn": against("new"), "policies_to_train": ["main", "new"]}
    trainer.add_policy("new", policy="old", **both)
    trainer.reset_config({"lr": 0.02, "multiagent": {"policies_to_train": ["main"]}})
    assert trainer.get_policy("new").hyper.value("lr") == pytest.approx(0.02)
    trainer.set_policies_to_train(["main", "new"])
    trainer.train()
    assert set(trainer.train()["info"]["learner"]) == {"main", "new"}
    trainer.reset_config({"multiagent": {"policies_to_train": ["main"]}})
    assert set(trainer.train()["info"]["learner"]) == {"main"}


def test_a_policy_that_takes_a_removed_ones_id_has_none_of_its_games(trainer):
    table = WinRates(trainer.workers)
    trainer.add_policy("rival", RandomPolicy, policy_mapping_fn=against("rival"))
    for _ in range(2):
        table(trainer.train())
    assert table.games("main", "rival") > 0
    trainer.remove_policy("rival")
    trainer.add_policy("rival", policy="main")
    assert (table.games("main", "rival"), "rival" in table.ratings) == (0, False)
