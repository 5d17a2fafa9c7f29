"""A mapping that sets one policy against others, each episode on a random side."""

import dataclasses
import random
from collections.abc import Collection, Sequence
from typing import Any

from rollflow.core.errors import ConfigError, check_names
from rollflow.workers.policy_specs import check_is_known

_MATCH = "match"


@dataclasses.dataclass(frozen=True)
class AgainstOpponents:
    """A `policy_mapping_fn`: `policy_id` plays one of the `teams`, and an opponent all the others.

    Each team is a list of agent ids. Both draws follow from `seed` and the episode's id, and stay
    in `episode.user_data["match"]`. Without any opponent, the policy plays against itself.
    """

    policy_id: str
    opponents: Sequence[str]
    teams: Sequence[Sequence[Any]]
    seed: int = 0

    def __post_init__(self) -> None:
        for listed in (self.opponents, self.teams, *self.teams):
            check_names("Each of `opponents`, `teams` and the teams in that", listed)

    def __call__(self, agent_id: Any, episode: Any, worker: Any) -> str:
        known = self.opponents if worker is None else worker.policy_mapping.policy_ids
        match = episode.user_data.get(_MATCH)
        if match is None or match[1] not in known:  # The opponent may have been removed.
            rng = random.Random(f"{self.seed} {episode.episode_id}")
            team = rng.randrange(len(self.teams))
            opponent = rng.choice(
                [one for one in self.opponents if one in known] or [self.policy_id]
            )
            match = episode.user_data[_MATCH] = match[0] if match else team, opponent
        if not any(agent_id in team for team in self.teams):
            raise ConfigError(f"The agent {agent_id!r} is in none of the teams {self.teams}.")
        return self.policy_id if agent_id in self.teams[match[0]] else match[1]


def check_opponents(mapping: Any, policy_ids: Collection[str]) -> None:
    """Refuses a new `AgainstOpponents` with an unknown id, which it would take as removed."""
    if isinstance(mapping, AgainstOpponents):
        for name in (mapping.policy_id, *mapping.opponents):
            check_is_known(name, policy_ids)
