"""A trainer's part in `record_order` and `replay_order`."""

import zlib

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.dataflow.answer_order import AnswerOrder, OrderRecorder, OrderReplayer
from rollflow.dataflow.links import link_of
from rollflow.workers import WorkerSet

ORDER_KEYS = ("record_order", "replay_order")


def check_config(config: Config) -> None:
    """Refuses to record or replay a run that no seed could repeat."""
    for key in ORDER_KEYS:
        if config[key] and config["seed"] is None:
            raise ConfigError(f"{key!r} needs a 'seed', or no run could be repeated.")


def check_plan(workers: WorkerSet, config: Config) -> None:
    """Refuses to record or replay a plan in which timing decides more than the driver sees."""
    links = map(link_of, workers.remote_workers())
    has_aggregators = any(getattr(link, "for_aggregator", None) is not None for link in links)
    for key in ORDER_KEYS:
        if config[key] and (workers.local_worker().learner_threads or has_aggregators):
            raise ConfigError(
                f"{key!r} does not work with a learner thread or with aggregators, since their "
                "timing is not the order of the workers' answers. A3C, EASGD and ASP have neither."
            )


def answer_order(config: Config) -> AnswerOrder:
    """Opens the file that the config names, if it names one."""
    run = f"seed={config['seed']} num_workers={config['num_workers']}"
    if config["record_order"]:
        return OrderRecorder(config["record_order"], run)
    return OrderReplayer(config["replay_order"], run) if config["replay_order"] else AnswerOrder()


def weights_checksum(workers: WorkerSet) -> int:
    checksum = 0
    for packed in workers.local_worker().packed_weights().values():
        checksum = zlib.crc32(packed.buffer.data, checksum)
    return checksum
