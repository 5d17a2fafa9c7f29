"""What only real GPUs can show. Each case runs in a process of its own, with one framework."""

import functools

import pytest

from tests.gpu.cases import skip_without
from tests.helpers import FRAMEWORKS, run_python

pytestmark = pytest.mark.gpu

COUNTING = {
    "torch": "import torch; print(torch.cuda.device_count())",
    "tf2": "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))",
}


@functools.cache
def gpus_found(framework):
    return int(run_python(COUNTING[framework]))


def run_case(case, framework, gpus, *arguments):
    skip_without(framework)
    if gpus_found(framework) < gpus:
        pytest.skip(f"needs {gpus} GPU(s) in {framework}")
    call = f"from tests.gpu import cases; cases.{case}({framework!r}, {gpus}, *{arguments!r})"
    run_python(call, NVIDIA_TF32_OVERRIDE="0")


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_gpus_give_the_cpus_update(framework, gpus, compile):
    run_case("same_update_as_the_cpu", framework, gpus, compile)


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_ppo_learns_on_gpus_and_its_policy_opens_on_the_cpu(framework, gpus, tmp_path):
    run_case("ppo_learns", framework, gpus, str(tmp_path))


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_host_waits_no_more_often_for_more_epochs(gpus):
    run_case("no_wait_per_minibatch", "torch", gpus)


def test_two_trials_share_one_gpu(tmp_path):
    skip_without("ray")
    run_case("trials_share_a_gpu", "torch", 1, str(tmp_path))


def test_ddppo_learns_over_nccl():
    skip_without("ray")
    run_case("ddppo_learns", "torch", 2)
