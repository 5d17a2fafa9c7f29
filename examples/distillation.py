"""Distillation: a small student learns a teacher's action probabilities on its own episodes."""

import tempfile

from rollflow import build_trainer, load_policy
from rollflow.algorithms import PPOTrainer
from rollflow.execution import ParallelRollouts, StandardMetricsReporting, TrainOneStep
from rollflow.policies import build_policy_class, ops, pure


@pure
def kl_from_the_teacher(policy, model, dist_class, batch):
    teacher, student = (
        dist_class(batch["teacher_inputs"], model),
        dist_class(model(batch)[0], model),
    )
    return ops.mean(teacher.kl(student))


class AskTeacher:
    """Adds the teacher's outputs for each row."""

    resumable = True  # The teacher never changes, so a checkpoint need not hold it.

    def __init__(self, checkpoint):
        self.teacher = load_policy(checkpoint)

    def __call__(self, batch):
        batch["teacher_inputs"] = self.teacher.compute_outputs(batch)[0]
        return batch


def execution_plan(workers, config):
    train_op = (
        ParallelRollouts(workers)
        .for_each(AskTeacher(config["teacher"]))
        .for_each(TrainOneStep(workers, num_sgd_iter=8, sgd_minibatch_size=256))
    )
    return StandardMetricsReporting(train_op, workers, config)


Distillation = build_trainer(
    "Distillation",
    default_policy=build_policy_class("Student", loss_fn=kl_from_the_teacher),
    execution_plan=execution_plan,
    default_config={"teacher": None, "lr": 1e-2, "model": {"fcnet_hiddens": [8]}},
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with PPOTrainer({"seed": 0}, "CartPole-v1") as teacher:
            for _ in range(12):
                teacher.train()
            teacher.save(folder)
        with Distillation({"seed": 0, "teacher": folder}, "CartPole-v1") as student:
            for _ in range(6):
                student.train()
            print(f"Mean return: {student.evaluate()['evaluation']['episode_reward_mean']:.1f}")
