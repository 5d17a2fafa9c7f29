"""Times one workload on Rollflow's stock trainer. Arguments: workload, seed, JSON options."""

import json
import sys
import time

from workloads import WORKLOADS, measure


def config_for(workload, seed, compile, workers=0, native=False, **settings):
    config = {
        "env": workload.env,
        "seed": seed,
        "compile": compile,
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
    if native:
        import gymnasium

        config["env"] = lambda context: gymnasium.make_vec(workload.env, context.num_envs)
        # It spends rows on resets, so a round is a little short of a full batch.
        config["train_batch_size"] = workload.batch // 2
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


def main():
    started = time.perf_counter()
    from rollflow.algorithms import IMPALATrainer, PPOTrainer

    workload, options = WORKLOADS[sys.argv[1]], json.loads(sys.argv[3])
    is_ppo = sys.argv[1].startswith("ppo")
    trainer_class, configure = (
        (PPOTrainer, config_for) if is_ppo else (IMPALATrainer, impala_config)
    )
    with trainer_class(configure(workload, int(sys.argv[2]), **options)) as trainer:

        def iterate():
            result = trainer.train()
            return result["info"]["num_steps_trained"], result["episode_reward_mean"]

        measure(workload, started, iterate)
        if options["compile"] and not trainer.get_policy().learner.compilations:
            sys.exit("The learner did not compile, so this is no figure for a compiled one.")


if __name__ == "__main__":
    main()
