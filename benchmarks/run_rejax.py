"""Times a PPO workload on rejax, which compiles gymnax's environment into its JAX program.

Arguments: workload, seed, JSON options.
"""

import json
import math
import os
import sys
import time

from workloads import WORKLOADS, measure


def main():
    started = time.perf_counter()
    if json.loads(sys.argv[3])["threads"] == 1:  # JAX has no setting for its threads.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import jax
    import rejax

    workload = WORKLOADS[sys.argv[1]]
    ppo = rejax.PPO.create(
        env=workload.env,
        num_envs=workload.envs,
        num_steps=workload.steps,
        num_minibatches=workload.batch // workload.minibatch,
        num_epochs=workload.epochs,
        learning_rate=workload.lr,
        gamma=workload.gamma,
        ent_coef=0,
        agent_kwargs={"activation": "tanh"},
    )
    train = jax.jit(ppo.train_iteration)
    state = ppo.init_state(jax.random.PRNGKey(int(sys.argv[2])))

    def iterate():
        nonlocal state
        state = train(state)
        return int(state.global_step), math.nan  # It keeps no returns of training episodes.

    measure(workload, started, iterate)


if __name__ == "__main__":
    main()
