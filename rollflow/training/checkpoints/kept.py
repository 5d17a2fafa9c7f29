"""Keeping a run's best and last checkpoints, and finding the best again."""

import itertools
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from rollflow.core.errors import CheckpointError, ConfigError, check_choice, check_count, suggest
from rollflow.core.files import os_errors_explained, write_file
from rollflow.core.notices import warn_once
from rollflow.results.files import numbers
from rollflow.training.checkpoints.storage import Folder, LocalFolder, folder_at

KEPT_FOLDER = "checkpoints"
INDEX = "index.json"


class _Entry(BaseModel):
    folder: str = Field(pattern=r"^\d+(-\d+)?$")
    iteration: int
    score: float | None = None


class _Index(BaseModel):
    best_by: str | None = None
    best_mode: str = "max"
    best: list[_Entry] = []
    """The best comes first."""
    last: list[_Entry] = []
    """The latest comes first."""
    unscored: list[_Entry] = []
    """The one whose weights a parallel evaluation is to score."""

    def folders(self) -> set[str]:
        return {entry.folder for entry in (*self.best, *self.last, *self.unscored)}


def _read_index(folder: Folder) -> _Index:
    try:
        return _Index.model_validate_json(folder.read(INDEX))
    except (FileNotFoundError, NotADirectoryError):
        return _Index()
    except (OSError, ValidationError) as error:
        raise CheckpointError(f"Cannot read {folder.address}/{INDEX}: {error}") from None


def best_checkpoint(run_folder: Any) -> str:
    """Returns the path or address of the best checkpoint that the run in this folder has kept."""
    run = folder_at(run_folder)
    index = _read_index(kept := run.child(KEPT_FOLDER))
    if not index.best:
        why = f"no result has had a number under {index.best_by!r}"
        why = why if index.best_by else "give one run or trial that was trained with --best-by"
        raise CheckpointError(f"{run.address} has no best checkpoint: {why}.")
    return kept.child(index.best[0].folder).address


class KeptCheckpoints:
    """Keeps the best and the last few checkpoints of a run, in `checkpoints/` of its local folder.

    The `keep_best` best are those with the highest value under the result key `best_by`, or with
    `best_mode="min"` the lowest. It goes on with whatever the folder has kept already.
    """

    def __init__(
        self,
        run_folder: str | os.PathLike[str],
        best_by: str | None = None,
        best_mode: str = "max",
        keep_best: int = 1,
        keep_last: int = 0,
    ) -> None:
        check_choice("'best_mode'", best_mode, ("max", "min"))
        self._keep_best = check_count("'keep_best'", keep_best)
        self._keep_last = check_count("'keep_last'", keep_last, least=0)
        # The latest evaluation's score is repeated for iterations whose weights it did not measure.
        self._key = best_by and re.sub("^latest_evaluation/", "evaluation/", best_by)
        self._mode = best_mode
        self._path = Path(run_folder).expanduser() / KEPT_FOLDER
        with os_errors_explained("write to", self._path):
            index = self._index = _read_index(LocalFolder(self._path))
        if self._key and index.best and (index.best_by, index.best_mode) != (self._key, best_mode):
            raise ConfigError(
                f"{run_folder} has kept its best by the {index.best_mode} of {index.best_by!r}. "
                f"To rank by something else, move {self._path} away."
            )
        self._latest: tuple[Any, _Entry] | None = None

    def keep_if_best(self, trainer: Any, result: dict[str, Any]) -> None:
        """Saves the trainer if the result that its `train()` has just given is among the best."""
        if not self._key:
            return
        values, config = numbers(result), trainer.config
        if result and self._key not in values:
            warn_once(f"A result has no {self._key!r} to rank by. {suggest(self._key, values)}")
        index = self._index.model_copy(update={"best_by": self._key, "best_mode": self._mode})
        # A parallel evaluation scores the weights from before its iteration.
        lags = config["evaluation_parallel_to_training"] and self._key.startswith("evaluation/")
        iteration, score = trainer.iteration - lags, float(values.get(self._key, math.nan))
        if self._is_among_the_best(iteration, score):
            saved = index.unscored if lags else [self._saved(trainer)]
            new = [e.model_copy(update={"score": score}) for e in saved if e.iteration == iteration]
            ranked = sorted(index.best + new, key=lambda entry: self._rank(entry.score))
            index.best = ranked[: self._keep_best]
        every = config["evaluation_interval"]
        is_scored_next = lags and every and (trainer.iteration + 1) % every == 0
        index.unscored = [self._saved(trainer)] if is_scored_next else []
        self._commit(index)

    def keep_as_last(self, trainer: Any) -> None:
        """Saves the trainer as one of the `keep_last` last checkpoints, and removes the oldest."""
        if self._keep_last:
            earlier = [entry for entry in self._index.last if entry.iteration != trainer.iteration]
            last = [self._saved(trainer), *earlier][: self._keep_last]
            self._commit(self._index.model_copy(update={"last": last}))

    def _rank(self, score: Any) -> float:
        return -score if self._mode == "max" else score

    def _is_among_the_best(self, iteration: int, score: float) -> bool:
        best = self._index.best
        # A run that resumes after a crash repeats some iterations.
        if not math.isfinite(score) or (iteration, score) in [(e.iteration, e.score) for e in best]:
            return False
        return sum(self._rank(e.score) <= self._rank(score) for e in best) < self._keep_best

    def _saved(self, trainer: Any) -> _Entry:
        """Saves the trainer in a new folder, unless this very iteration has one."""
        now = trainer.run_id, trainer.iteration, trainer.get_own_state()["seconds"]
        if (
            self._latest
            and self._latest[0] == now
            and (self._path / self._latest[1].folder).exists()
        ):
            return self._latest[1]
        names = (f"{trainer.iteration:06}" + (f"-{n}" if n else "") for n in itertools.count())
        name = next(name for name in names if not (self._path / name).exists())
        try:
            trainer.save_checkpoint(str(self._path / name))
        except BaseException:
            shutil.rmtree(self._path / name, ignore_errors=True)
            raise
        self._latest = now, _Entry(folder=name, iteration=trainer.iteration)
        return self._latest[1]

    def _commit(self, index: _Index) -> None:
        """Writes the index, and only then removes the checkpoints that it no longer lists."""
        if index == self._index:
            return
        self._path.mkdir(parents=True, exist_ok=True)
        write_file(self._path / INDEX, json.dumps(index.model_dump(), indent=1).encode())
        dropped, self._index = self._index.folders() - index.folders(), index
        for name in dropped:
            shutil.rmtree(self._path / name, ignore_errors=True)
