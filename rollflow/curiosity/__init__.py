"""Models whose errors are a bonus for exploring. The `Curiosity` operator trains and uses them."""

from typing import Any

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.settings import Config, Sections, refuse_unknown_keys
from rollflow.curiosity.ensembles import ICM, MICM, Disagreement
from rollflow.curiosity.model import CuriosityConfig, CuriosityModel
from rollflow.curiosity.ndigo import NDIGO
from rollflow.curiosity.rnd import RND

_MODULES = {"icm": ICM, "micm": MICM, "disagreement": Disagreement, "ndigo": NDIGO, "rnd": RND}


def read_curiosity(given: Config) -> tuple[type[CuriosityModel], dict[str, Any]]:
    """The class that `type` names, and all its settings, checked."""
    if (name := str(given.get("type")).lower()) not in _MODULES:
        raise ConfigError(
            f"'curiosity.type' cannot be {given.get('type')!r}. {suggest(name, _MODULES)}"
        )
    module = _MODULES[name]
    sections: Sections = CuriosityConfig, *module.own_sections
    known = [key for section in sections for key in section.fields_by_key()]
    refuse_unknown_keys(given, ["type", *known], "curiosity.")
    return module, {k: v for s in sections for k, v in s.read(given, "curiosity.").items()}
