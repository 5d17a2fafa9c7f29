from tests.helpers import run_python

PROGRAM = """
    import json, sys
    sys.modules["ray"] = None  # Importing it now raises.
    import pytest
    from rollflow import ConfigError, load_policy, start_ray
    from rollflow.algorithms import PPOTrainer
    from rollflow.cli.commands import app
    from rollflow.dataflow import from_range
    from rollflow.execution import ReplayActor
    from rollflow.workers import RolloutWorker
    from tests.helpers import assert_same

    folder = sys.argv[1]
    config = {"env": "CartPole-v1", "seed": 0, "compile": False, "train_batch_size": 64}
    with PPOTrainer(config | {"evaluation_interval": 1, "evaluation_duration": 1}) as straight:
        straight.train()
        saved = straight.save(folder + "/saved")
        straight.train()
        exported = straight.export_model("checkpoint", folder)["checkpoint"]
    with PPOTrainer(config) as resumed:
        resumed.restore(saved)
        assert resumed.train()["training_iteration"] == resumed.iteration == 2
        assert_same(resumed.get_weights(), straight.get_weights())
        assert_same(load_policy(exported).get_weights(), resumed.get_policy().get_weights())
        resumed.reset(config)
        assert (resumed.iteration, resumed.logdir, resumed.trial_id) == (0, None, "default")

    for needs_ray in (
        start_ray,
        RolloutWorker.as_remote,
        ReplayActor.options,
        lambda: from_range(2),
        lambda: PPOTrainer(config | {"num_workers": 1}),
        lambda: PPOTrainer(config, storage=object()),
        lambda: PPOTrainer.default_resource_request(config),
        lambda: saved.checkpoint,
    ):
        with pytest.raises(ConfigError, match=r"needs Ray.*pip install 'ray\\[tune\\]'"):
            needs_ray()

    flags = ["--run", "PPO", "--config", json.dumps(config), "--out", folder + "/run"]
    app(["train", *flags, "--stop", '{"training_iteration": 1}'])
"""


def test_ppo_trains_saves_and_resumes_and_what_needs_ray_says_so(tmp_path):
    assert "training_iteration reached" in run_python(PROGRAM, tmp_path)


def test_a_folder_called_ray_is_not_taken_for_ray():
    run_python("""
        import sys, types, pytest
        sys.modules["ray"] = folder = types.ModuleType("ray")
        folder.__path__ = []
        from rollflow import ConfigError
        from rollflow.core.ray_runtime import is_actor, ray_is_running, start_ray

        assert not is_actor(object()) and not ray_is_running()
        with pytest.raises(ConfigError, match="needs Ray"):
            start_ray()
    """)
