"""Writes config.md from the sections that declare the keys."""

import json
from pathlib import Path

from rollflow import algorithms
from rollflow.algorithms.apex import ApexConfig
from rollflow.algorithms.asp import ASPConfig
from rollflow.algorithms.continuous import ContinuousConfig
from rollflow.algorithms.cppo import ConstraintConfig
from rollflow.algorithms.easgd import EASGDConfig, LocalTrainingConfig
from rollflow.algorithms.impala import LearnerThreadConfig
from rollflow.algorithms.td3 import DelayConfig, TD3PolicyConfig
from rollflow.curiosity.ensembles import ICMConfig, MembersConfig, MICMConfig
from rollflow.curiosity.model import CuriosityConfig
from rollflow.curiosity.ndigo import NDIGOConfig
from rollflow.execution.metric_ops import ReportingConfig
from rollflow.execution.on_policy import CuriosityKey, ShufflingConfig
from rollflow.execution.replay_setup import ReplayConfig, UpdatesConfig
from rollflow.execution.rollout_ops import AsyncConfig
from rollflow.models.config import ModelConfig
from rollflow.offline.config import DataConfig
from rollflow.policies import ActionNoiseConfig
from rollflow.policies.actor_critic import ActorCriticConfig, EpochsConfig, VTraceConfig
from rollflow.policies.config import PolicyConfig
from rollflow.policies.methods.cppo import CPPOPolicyConfig
from rollflow.policies.methods.cql import ConservatismConfig, CQLPolicyConfig
from rollflow.policies.methods.dqn import DQNPolicyConfig
from rollflow.policies.methods.impala import IMPALAPolicyConfig
from rollflow.policies.methods.iql import IQLPolicyConfig
from rollflow.policies.methods.lookahead import LookaheadPolicyConfig
from rollflow.policies.methods.marwil import MARWILPolicyConfig
from rollflow.policies.methods.ppo import PPOPolicyConfig
from rollflow.policies.methods.sac import SACPolicyConfig
from rollflow.policies.methods.vmpo import VMPOPolicyConfig
from rollflow.policies.off_policy import OffPolicyConfig
from rollflow.training.config import INERT_KEYS, RunConfig
from rollflow.training.evaluation import EvaluationConfig
from rollflow.workers.config import RemoteConfig, SamplingConfig

PAGE = Path(__file__).with_name("config.md")
SECTIONS = {
    "Run": RunConfig,
    "Sampling": SamplingConfig,
    "Policy": PolicyConfig,
    "Model": ModelConfig,
    "Remote workers": RemoteConfig,
    "Reporting": ReportingConfig,
    "Evaluation": EvaluationConfig,
    "Logged data": DataConfig,
    "Actor and critic": ActorCriticConfig,
    "The loss of PPO, DD-PPO and APPO": PPOPolicyConfig,
    "The epochs of PPO, DD-PPO, CPPO and V-MPO": EpochsConfig,
    "Their order of rows": ShufflingConfig,
    "Asynchronous sampling": AsyncConfig,
    "IMPALA's and APPO's learner": LearnerThreadConfig,
    "V-trace": VTraceConfig,
    "IMPALA's loss": IMPALAPolicyConfig,
    "EASGD's and ASP's workers": LocalTrainingConfig,
    "EASGD": EASGDConfig,
    "ASP": ASPConfig,
    "Replay": ReplayConfig,
    "Updates in DQN, Ape-X and SAC": UpdatesConfig,
    "Policies that learn from replay": OffPolicyConfig,
    "DQN's, Ape-X's and Lookahead's policy": DQNPolicyConfig,
    "Ape-X": ApexConfig,
    "SAC": SACPolicyConfig,
    "TD3's and DDPG's policy": TD3PolicyConfig,
    "Their delay": DelayConfig,
    "Their exploration": ActionNoiseConfig,
    "MARWIL": MARWILPolicyConfig,
    "CQL's penalty": ConservatismConfig,
    "CQL": CQLPolicyConfig,
    "IQL": IQLPolicyConfig,
    "The continuous trainer": ContinuousConfig,
    "Lookahead": LookaheadPolicyConfig,
    "CPPO's controller": ConstraintConfig,
    "CPPO's loss": CPPOPolicyConfig,
    "V-MPO": VMPOPolicyConfig,
    "Curiosity": CuriosityKey,
    "Inside `curiosity`": CuriosityConfig,
    "Inside `curiosity`, for ICM and MICM": ICMConfig,
    "Inside `curiosity`, for MICM and disagreement": MembersConfig,
    "Inside `curiosity`, for MICM": MICMConfig,
    "Inside `curiosity`, for NDIGO": NDIGOConfig,
}
INTRODUCTION = """\
# Config keys

<!-- Written by `make docs`. Change the keys' declarations, not this page. -->

A config is a plain dictionary. An unknown or out-of-range key is a `ConfigError`. The keys under
Model go inside `model`.
"""


def listed(items):
    return ", ".join(f"`{item}`" for item in items)


def page():
    lines = [INTRODUCTION]
    for title, section in SECTIONS.items():
        lines += [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in section.fields_by_key().items():
            default = json.dumps(field.get_default(call_default_factory=True))
            lines.append(f"| `{key}` | `{default}` | {' '.join(field.description.split())} |")
        lines.append("")
    lines += ["## Other defaults", ""]
    members = {name: getattr(algorithms, name) for name in algorithms.__all__}
    members |= {cls.default_policy.__name__: cls.default_policy for cls in members.values()}
    for name, member in sorted(members.items()):
        is_trainer = name.endswith("Trainer")
        if changed := member.default_config if is_trainer else member.get_default_config():
            lines.append(f"- `{name}`: {listed(f'{k}={v}' for k, v in changed.items())}")
    lines += ["", "## Accepted from RLlib", ""]
    lines.append(f"These change nothing, but a plan can read them: {listed(INERT_KEYS)}.")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
