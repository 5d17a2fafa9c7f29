"""The stock policies under RLlib's names, which have a class for each framework."""

from typing import Any

from rollflow.rllib.policies import building  # noqa: F401  It gives them `with_updates`.
from rollflow.rllib.policies.gradient import TFPolicy, TorchPolicy
from rollflow.rllib.policies.off_policy import CQL, DDPG, DQN, MARWIL, R2D2, SAC, SimpleQ
from rollflow.rllib.policies.on_policy import A3C, APPO, PG, PPO, VTrace


def _for_each_framework(name: str, method: type) -> list[Any]:
    members = {"__module__": __name__, "__doc__": method.__doc__}
    bases = {"Torch": TorchPolicy, "TF": TFPolicy}
    make: Any = type(TFPolicy)
    return [make(f"{name}{key}Policy", (base, method), members) for key, base in bases.items()]


PGTorchPolicy, PGTFPolicy = _for_each_framework("PG", PG)
A3CTorchPolicy, A3CTFPolicy = _for_each_framework("A3C", A3C)
PPOTorchPolicy, PPOTFPolicy = _for_each_framework("PPO", PPO)
AsyncPPOTorchPolicy, AsyncPPOTFPolicy = _for_each_framework("AsyncPPO", APPO)
VTraceTorchPolicy, VTraceTFPolicy = _for_each_framework("VTrace", VTrace)
SimpleQTorchPolicy, SimpleQTFPolicy = _for_each_framework("SimpleQ", SimpleQ)
DQNTorchPolicy, DQNTFPolicy = _for_each_framework("DQN", DQN)
R2D2TorchPolicy, R2D2TFPolicy = _for_each_framework("R2D2", R2D2)
DDPGTorchPolicy, DDPGTFPolicy = _for_each_framework("DDPG", DDPG)
SACTorchPolicy, SACTFPolicy = _for_each_framework("SAC", SAC)
CQLTorchPolicy, CQLTFPolicy = _for_each_framework("CQL", CQL)
MARWILTorchPolicy, MARWILTFPolicy = _for_each_framework("MARWIL", MARWIL)

ppo_surrogate_loss = PPO.loss
actor_critic_loss = A3C.loss
pg_loss = PG.loss
build_q_losses = DQN.loss
