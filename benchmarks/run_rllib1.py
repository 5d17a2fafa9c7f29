"""Times IMPALA on RLlib 1.13's execution plan, under Python 3.8. Arguments: as for the others."""

import json
import os
import sys
import tempfile
import time

from workloads import WORKLOADS, measure


def main():
    started = time.perf_counter()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", CUDA_VISIBLE_DEVICES="")
    import ray
    import torch
    from ray.rllib.agents.impala import ImpalaTrainer

    workload, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
    torch.set_num_threads(json.loads(sys.argv[3])["threads"])
    # This Ray would swap a loopback address for the machine's routable one.
    ray._private.services.get_node_ip_address = lambda *_: "127.0.0.1"
    ray.init(num_cpus=workload.workers, include_dashboard=False, log_to_driver=False)
    config = {
        "_disable_execution_plan_api": False,
        "framework": "torch",
        "simple_optimizer": True,  # The plain learner thread, as there is no GPU to load.
        "seed": seed,
        "num_gpus": 0,
        "num_workers": workload.workers,
        "num_envs_per_worker": workload.envs // workload.workers,
        "rollout_fragment_length": workload.steps,
        "train_batch_size": workload.batch,
        "lr": workload.lr,
        "entropy_coeff": workload.entropy_coeff,
        "model": {"fcnet_hiddens": [64, 64], "vf_share_layers": False},
        "min_time_s_per_reporting": 0,
        "timesteps_per_iteration": workload.steps_per_iteration,
        "logger_config": {"type": "ray.tune.logger.NoopLogger", "logdir": tempfile.gettempdir()},
    }
    trainer = ImpalaTrainer(config, workload.env)

    # With its plan switched on, this version's own count of trained steps is far too low.
    policy, trained = trainer.get_policy(), []
    learn = policy.learn_on_batch

    def counting(batch):
        info = learn(batch)
        trained.append(batch.count)
        return info

    policy.learn_on_batch = counting

    def iterate():
        result = trainer.train()
        return sum(trained), result["episode_reward_mean"]

    measure(workload, started, iterate)
    ray.shutdown()


if __name__ == "__main__":
    main()
