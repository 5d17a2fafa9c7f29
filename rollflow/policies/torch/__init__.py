"""The PyTorch backend."""

from rollflow.policies.torch.models import TorchModel

__all__ = ["TorchModel"]
