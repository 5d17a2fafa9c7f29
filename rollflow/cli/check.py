"""`rollflow check`: Gymnasium's checker, and then a short run of random actions."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.utils import env_checker

from rollflow.batches import DEFAULT_POLICY_ID, MultiAgentBatch
from rollflow.cli.env_findings import Measurements
from rollflow.cli.progress import say
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.settings import Config, refuse_unknown_keys
from rollflow.envs.creation import EnvContext, EnvCreator, env_creator_for
from rollflow.envs.external import ExternalEnvs
from rollflow.envs.multi_agent import AgentEnvs
from rollflow.envs.vector import SerialEnvs, open_envs
from rollflow.policies import RandomPolicy
from rollflow.workers import PolicySpec, RolloutWorker
from rollflow.workers.sampler_factory import inspect_and_close

_STEPS_AT_A_TIME = 100
_COLOURS_AND_PREFIX = re.compile(r"\x1b\[\d+m|WARN: ")
# The run measures whether infinite bounds matter, and Rollflow rescales actions itself.
_NOT_A_FAULT = re.compile("value is -?infinity|symmetric and normalized|unconventional shape")


def check_env(config: Config, steps: int) -> bool:
    """Prints what is wrong with an environment or may hurt learning. Returns whether it works."""
    refuse_unknown_keys(config, ["env", "env_config", "seed"])
    steps, creator = check_count("--steps", steps), env_creator_for(config["env"])
    config = {"env_config": {}, "seed": 0, **config}
    findings: list[tuple[str, str]] = []
    with _errors_noted(findings, "Gymnasium's checker"):
        _run_gymnasiums_checker(creator, config, findings)
    with _errors_noted(findings, "A run with random actions"):
        for name, measured in _measure(creator, config, steps).items():
            whose = "" if name == DEFAULT_POLICY_ID else f"Agent {name}: "
            for line in measured.summary():
                say(whose + line)
            findings += [(kind, whose + text) for kind, text in measured.findings()]
    for kind, text in sorted(dict.fromkeys(findings), key=lambda finding: finding[0]):
        say(f"{kind}: {text}")
    if not findings:
        say("Nothing was found that would hurt learning.")
    return all(kind != "Error" for kind, _ in findings)


@contextlib.contextmanager
def _errors_noted(findings: list[tuple[str, str]], stage: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        said = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())[:1]])
        findings.append(("Error", f"{stage} stopped at {' '.join(said.split())}"))


def _run_gymnasiums_checker(
    creator: EnvCreator, config: Config, findings: list[tuple[str, str]]
) -> None:
    envs = open_envs(creator, _context(config))
    with contextlib.closing(envs), warnings.catch_warnings(record=True, action="always") as caught:
        env = envs.members[0]
        if not (isinstance(envs, SerialEnvs) and isinstance(env, gymnasium.Env)):
            say("Gymnasium's checker is left out, since it takes only a single gymnasium.Env.")
            return
        try:
            env_checker.check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
        finally:
            texts = [_COLOURS_AND_PREFIX.sub("", str(one.message)) for one in caught]
            findings += [("Warning", text) for text in texts if not _NOT_A_FAULT.search(text)]


def _context(config: Config) -> EnvContext:
    return EnvContext(config["env_config"], seed=config["seed"])


def _measure(creator: EnvCreator, config: Config, steps: int) -> dict[str, Measurements]:
    """Plays `steps` random steps, and returns what was seen by each of the first agents."""
    envs = open_envs(creator, _context(config))
    arguments: dict[str, Any] = {"policy_spec": RandomPolicy}
    if isinstance(envs, ExternalEnvs):
        envs.close()
        raise ConfigError("An ExternalEnv starts its own episodes, so it cannot be tried.")
    if isinstance(envs, AgentEnvs):
        names = [*map(str, inspect_and_close(envs, config["seed"]).agents)]
        arguments["policy_spec"] = dict.fromkeys(names, PolicySpec(RandomPolicy))
        arguments["policy_mapping_fn"] = lambda a, *_, **__: str(a) if str(a) in names else names[0]
    else:
        envs.close()
    settings = {**config, "clip_rewards": False}
    length = min(steps, _STEPS_AT_A_TIME)
    worker = RolloutWorker(
        env_creator=creator, policy_config=settings, rollout_fragment_length=length, **arguments
    )
    try:
        measured = {name: Measurements(policy) for name, policy in worker.policy_map.items()}
        for _ in range(0, steps, length):
            batch = worker.sample()
            is_lone = not isinstance(batch, MultiAgentBatch)
            for name, rows in (
                {DEFAULT_POLICY_ID: batch} if is_lone else batch.policy_batches
            ).items():
                measured[name].add(rows)
    finally:
        worker.stop()
    return {name: one for name, one in measured.items() if one.steps}
