"""The loggers of Ray Tune 1.x, which today's has dropped."""

from collections.abc import Sequence
from typing import Any

from ray.tune import Callback

from rollflow.core.settings import Config


class Logger:
    """The base of a logger of one trial. A subclass defines `on_result`, and may define `_init`."""

    def __init__(self, config: Config, logdir: str, trial: Any = None) -> None:
        self.config, self.logdir, self.trial = config, logdir, trial
        self._init()

    def _init(self) -> None:
        """Called once `config` and `logdir` are set."""

    def on_result(self, result: dict[str, Any]) -> None:
        """Called with each result."""

    def flush(self) -> None:
        """Writes what is buffered."""

    def close(self) -> None:
        """Called when the trial ends."""


class LegacyLoggerCallback(Callback):
    """Gives each trial one logger of each class."""

    def __init__(self, logger_classes: Sequence[type[Logger]] | type[Logger]) -> None:
        self._classes = [logger_classes] if isinstance(logger_classes, type) else logger_classes
        self._loggers: dict[str, list[Logger]] = {}

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._loggers[trial.trial_id] = [
            kind(trial.config, trial.path, trial) for kind in self._classes
        ]

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        for logger in self._loggers[trial.trial_id]:
            logger.on_result(result)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        for logger in self._loggers.pop(trial.trial_id, ()):
            logger.close()

    on_trial_error = on_trial_complete
