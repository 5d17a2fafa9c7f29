"""Has the programs' `ray.init` start a Ray that stays on this machine. It is a pytest plugin."""

import ray

from rollflow import start_ray

_init = ray.init


def _init_on_loopback(**options):
    ray.init = _init
    try:
        # The programs count on more cores than they keep busy.
        start_ray(**options | {"num_cpus": 16})
    finally:
        ray.init = _init_from_anywhere


def _init_from_anywhere(**options):
    return _init(**options) if options.get("address") else _init_on_loopback(**options)


ray.init = _init_from_anywhere
