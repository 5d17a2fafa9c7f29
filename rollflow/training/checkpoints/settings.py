"""The part of a checkpoint that says how its run was set up, for `evaluate` and `export`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollflow.sampling.env_statistics import Statistics, observation_normalizers
from rollflow.training.checkpoints import migrations
from rollflow.training.checkpoints.encoding import Decoder, Encoder
from rollflow.training.checkpoints.files import CheckpointFiles, CheckpointWriter


def write_settings(
    writer: CheckpointWriter, config: Mapping[str, Any], statistics: Sequence[Statistics | None]
) -> None:
    Encoder("config", writer.write).save({"config": config, "env_statistics": list(statistics)})


class SavedSettings:
    """Each value is loaded only when it is asked for."""

    def __init__(self, files: CheckpointFiles) -> None:
        self._decoder = Decoder("config", files.read, files.trust)
        if files.manifest["version"] == 1:
            state = Decoder("state", files.read, files.trust).data()
            self._config = migrations.config_from_format_1(files.manifest["config"])
            self.env_statistics: list[Statistics | None] = [{}]
            self.normalizers = migrations.normalizers_from_format_1(state)
        else:
            data = self._decoder.data()
            self._config = data["config"]
            self.env_statistics = self._decoder.decode(data["env_statistics"])
            self.normalizers = observation_normalizers(self.env_statistics)

    def has(self, key: str) -> bool:
        return bool(self._config.get(key))

    def get(self, key: str, *inner_keys: str) -> Any:
        """None if the config lacks it. Raises `Unloadable` or `Untrusted`."""
        data: Any = self._config
        for one in (key, *inner_keys):
            data = (data or {}).get(one)
        return self._decoder.decode(data)
