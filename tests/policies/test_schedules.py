import pytest

from rollflow.algorithms import A2CTrainer
from rollflow.policies import PPOPolicy
from tests.helpers import FRAMEWORKS, flat, make_worker, relative_error

WARM = {"warmup_steps": 100}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ([[100, 4], [300, 0]], {0: 4, 200: 2, 999: 0}),
        ({"type": "piecewise", "points": [[100, 4], [300, 0]], **WARM}, {0: 0, 50: 2, 200: 2}),
        ({"type": "constant", **WARM}, {25: 0.5, 100: 2, 999: 2}),
        ({"type": "linear", "total_steps": 400}, {0: 2, 100: 1.5, 400: 0, 999: 0}),
        ({"type": "linear", "total_steps": "3e2", "final": 1, **WARM}, {50: 1, 200: 1.5, 999: 1}),
        ({"type": "cosine", "total_steps": 400, **WARM}, {50: 1, 100: 2, 200: 1.5, 250: 1, 999: 0}),
        ({"type": "inverse_sqrt", **WARM}, {0: 0, 50: 1, 100: 2, 400: 1}),
    ],
)
def test_each_schedule_at_its_landmarks(schedule, expected):
    worker = make_worker(lr=2, lr_schedule=schedule, clip_param=2, clip_param_schedule=schedule)
    for timestep, value in expected.items():
        worker.set_global_vars({"timestep": timestep})
        hyper = worker.get_policy().hyper
        assert (hyper.value("lr"), hyper.value("clip_param")) == pytest.approx((value, value))


def test_a_schedule_counts_sampled_steps_and_survives_a_checkpoint(tmp_path):
    config = {"lr": 0.01, "lr_schedule": {"type": "linear", "total_steps": 512}}
    config |= {"timesteps_per_iteration": 0, "env": "CartPole-v1"}
    with A2CTrainer(config) as first, A2CTrainer(config) as second:
        first.train()
        second.restore(first.save(tmp_path))
        rates = [second.train()["info"]["learner"]["default_policy"] for _ in range(2)]
    assert [rate["learner_stats"]["cur_lr"] for rate in rates] == pytest.approx([0.0075, 0.005])


class WithTorchRMSProp(PPOPolicy):
    def make_optimizer(self):
        import torch

        return torch.optim.RMSprop(self.model.parameters(), self.config["lr"], alpha=0.9, eps=0.01)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_our_rmsprop_is_pytorchs(framework):
    settings = {"opt_type": "rmsprop", "rmsprop_decay": 0.9, "rmsprop_epsilon": 0.01}
    workers = make_worker(framework=framework, **settings), make_worker(policy=WithTorchRMSProp)
    batch, start = workers[0].sample(), flat(workers[0].get_policy().get_weights())
    for worker in workers * 3:
        worker.learn_on_batch(batch)
        worker.get_policy().set_state(worker.get_policy().get_state())
    assert relative_error(*(flat(w.get_policy().get_weights()) - start for w in workers)) < 1e-4
