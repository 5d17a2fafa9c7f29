import pytest

from tests.gpu import cases
from tests.helpers import FRAMEWORKS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_gpu_cases_pass_on_fake_gpus(framework, tmp_path):
    cases.skip_without(framework)
    cases.same_update_as_the_cpu(framework, 2, compile=framework == "tf2", fake=True)
    cases.ppo_learns(framework, 2, tmp_path, fake=True)


def test_ddppo_learns_on_fake_gpus(request):
    cases.skip_without("ray")
    request.getfixturevalue("ray_cluster")
    cases.ddppo_learns("torch", 2, fake=True)
