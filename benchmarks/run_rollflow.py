"""Times one workload on Rollflow's stock trainer. Arguments: workload, seed, JSON options."""

import json
import sys
import time

from workloads import WORKLOADS, measure


def config_for(workload, seed, workers=0, native=False, tensors=False, **settings):
    config = {
        "env": workload.env,
        "seed": seed,
        "num_workers": workers,
        "num_envs_per_worker": workload.envs // max(workers, 1),
        "rollout_fragment_length": workload.steps,
        "train_batch_size": workload.batch,
        "sgd_minibatch_size": workload.minibatch,
        "num_sgd_iter": workload.epochs,
        "lr": workload.lr,
        "gamma": workload.gamma,
        **settings,
    }
    if tensors:
        config["env"] = "rollflow.envs.torch:TensorCartPole"
    elif native or workload.native:
        import gymnasium

        config["env"] = lambda context: gymnasium.make_vec(workload.env, context.num_envs)
        # It spends rows on resets, so a round is a little short of a full batch.
        config["train_batch_size"] = workload.batch * 4 // 5
    return config


def impala_config(workload, seed, **settings):
    return {
        "env": workload.env,
        "seed": seed,
        "num_workers": workload.workers,
        "num_envs_per_worker": workload.envs // workload.workers,
        "rollout_fragment_length": workload.steps,
        "train_batch_size": workload.batch,
        "timesteps_per_iteration": workload.steps_per_iteration,
        "lr": workload.lr,
        "entropy_coeff": workload.entropy_coeff,
        **settings,
    }


def dqn_config(workload, seed, **settings):
    return {
        "env": workload.env,
        "seed": seed,
        "rollout_fragment_length": workload.steps_per_update,
        "train_batch_size": workload.batch,
        "timesteps_per_iteration": workload.steps_per_iteration,
        "buffer_size": workload.buffer_size,
        "learning_starts": workload.learning_starts,
        "target_network_update_freq": workload.target_update,
        "epsilon_timesteps": workload.epsilon_steps,
        "final_epsilon": workload.final_epsilon,
        "lr": workload.lr,
        "n_step": 1,
        **dict.fromkeys(["prioritized_replay", "double_q", "dueling"], False),
        **settings,
    }


def sac_config(workload, seed, **settings):
    return {
        "env": workload.env,
        "seed": seed,
        "train_batch_size": workload.batch,
        "timesteps_per_iteration": workload.steps_per_iteration,
        "learning_starts": workload.learning_starts,
        "lr": workload.lr,
        "model": {"fcnet_hiddens": [workload.width] * 2},
        **settings,
    }


def main():
    started = time.perf_counter()
    from rollflow.algorithms import DQNTrainer, IMPALATrainer, PPOTrainer, SACTrainer

    workload, options = WORKLOADS[sys.argv[1]], json.loads(sys.argv[3])
    trainer_class, configure, counter = {
        "ppo": (PPOTrainer, config_for, "num_steps_trained"),
        "impala": (IMPALATrainer, impala_config, "num_steps_trained"),
        "first": (PPOTrainer, config_for, "num_steps_trained"),
        "sac": (SACTrainer, sac_config, "num_steps_sampled"),
        "dqn": (DQNTrainer, dqn_config, "num_steps_sampled"),
    }[sys.argv[1].partition("-")[0]]
    if options.pop("own_parts", False):
        from own_parts import OwnModel, OwnPolicy

        trainer_class = trainer_class.with_updates(default_policy=OwnPolicy)
        options["model"] = {"custom_model": OwnModel}
    wants_profile = options.pop("profile", False)
    with trainer_class(configure(workload, int(sys.argv[2]), **options)) as trainer:

        def iterate():
            result = trainer.train()
            return result["info"][counter], result["episode_reward_mean"]

        measure(workload, started, iterate)
        if wants_profile:
            trainer.plan.profile(reset=True)
            for _ in range(workload.iterations):
                iterate()
            print(trainer.plan.profile())
        if options.get("compile") and not trainer.get_policy().learner.compilations:
            sys.exit("The learner did not compile, so this is no figure for a compiled one.")


if __name__ == "__main__":
    main()
