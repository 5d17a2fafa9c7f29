import contextlib
import os

import pytest

from rollflow.core import notices, start_ray, stop_ray

with contextlib.suppress(ImportError):  # tests/gpu runs without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ray_cluster():
    start_ray(num_cpus=2)
    yield
    stop_ray()


@pytest.fixture(autouse=True)
def said():
    """The notices that have been given in this test."""
    notices._said.clear()
    return notices._said


@pytest.fixture(autouse=True)
def _ray_is_still_running(request):
    """`rollflow train` stops Ray when it ends, and some tests run it in this process."""
    if "ray_cluster" in request.fixturenames:
        start_ray(num_cpus=2)


@pytest.fixture(scope="session", autouse=True)
def _own_compiler_cache(tmp_path_factory):
    """One for all the processes of this run of the tests."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.setdefault("ROLLFLOW_CACHE_DIR", str(folder / "compiled"))
