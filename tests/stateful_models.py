"""Models that are more than their parameters, one for each kind of state."""

import dataclasses

import numpy as np
import torch
from torch import nn

from rollflow.policies.torch import TorchModel

WIDTH = 4


class Base(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.first = nn.Linear(self.obs_flat_size, WIDTH)
        self.head, self.value = nn.Linear(WIDTH, self.num_outputs), nn.Linear(WIDTH, 1)

    def forward(self, batch):
        self.hidden = self.middle(self.first(batch["obs_flat"]))
        return self.head(self.hidden), []

    def value_function(self):
        return self.value(self.hidden)[:, 0]

    def middle(self, x):
        return x

    def change(self):
        """What a user does to it between iterations."""


class RunningStatistics(Base):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.norm = nn.BatchNorm1d(WIDTH)

    def middle(self, x):
        return self.norm(x)


class Dropout(Base):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.drop = nn.Dropout(0.5)

    def middle(self, x):
        return nn.functional.dropout(self.drop(x), 0.5, self.training)


class Frozen(Base):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pretrained = nn.BatchNorm1d(WIDTH).requires_grad_(False)
        self.in_eval = nn.BatchNorm1d(WIDTH).eval()

    def middle(self, x):
        return self.in_eval(self.pretrained(x))


class ExtraState(Base):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._hidden = {"gain": 1.0, 3: np.arange(2)}

    def get_extra_state(self):
        return dict(self._hidden)

    def set_extra_state(self, state):
        self._hidden = state

    def middle(self, x):
        return x * self._hidden["gain"]

    def change(self):
        self.set_extra_state({"gain": 3.0, 3: np.arange(5)})


class Buffers(Base):
    DTYPES = (torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.bool)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        for index, dtype in enumerate(self.DTYPES):
            self.register_buffer(f"b{index}", (3 * torch.rand(WIDTH)).to(dtype))
        self.register_buffer("phases", torch.rand(2, dtype=torch.complex128))
        self.register_buffer("unlisted", torch.rand(WIDTH), persistent=False)

    def middle(self, x):
        return x + self.unlisted + sum(getattr(self, f"b{i}").float() for i in range(5))

    def change(self):
        self.b0 += 1
        self.unlisted += 1


class PlainTensors(Base):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.projection = torch.randn(WIDTH, WIDTH)
        self.shift = np.random.default_rng().normal(size=WIDTH).astype(np.float32)

    def middle(self, x):
        return x @ self.projection + torch.tensor(self.shift)

    def change(self):
        self.projection = 2 * self.projection
        self.shift += 1


@dataclasses.dataclass
class Options:
    bias: float = 0.0


class PythonValues(Base):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.settings, self.options, self.mode = {"temperature": 1.0}, Options(), "plain"

    def middle(self, x):
        x = x / self.settings["temperature"] + self.options.bias
        return x if self.mode == "plain" else -x

    def change(self):
        self.settings["temperature"], self.options.bias, self.mode = 5.0, 2.0, "negated"


def with_an_rnn(kind, flattens=False, **options):
    class Recurrent(TorchModel):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.rnn, self.head = kind(4, 6, batch_first=True, **options), nn.Linear(6, 3)

        def get_initial_state(self):
            return [torch.zeros(self.rnn.num_layers, 6)] * (2 if kind is nn.LSTM else 1)

        def forward(self, batch, state, seq_lens):
            if flattens:
                self.rnn.flatten_parameters()
            state = tuple(part.transpose(0, 1).contiguous() for part in state)
            x = batch["obs_flat"].reshape(len(seq_lens), -1, 4)
            x, after = self.rnn(x, state if kind is nn.LSTM else state[0])
            self.outputs = self.head(x.reshape(-1, 6))
            after = after if kind is nn.LSTM else [after]
            return self.outputs[:, :2], [part.transpose(0, 1) for part in after]

        def value_function(self):
            return self.outputs[:, 2]

    return {"custom_model": Recurrent}
