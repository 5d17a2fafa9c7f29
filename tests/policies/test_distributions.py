import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from torch import distributions as reference

from rollflow.distributions.composite import distribution_for, input_size
from rollflow.envs.spaces import SpaceLayout
from rollflow.policies import ops


def gaussian(x):
    return reference.Independent(reference.Normal(x[:, :3], x[:, 3:].exp()), 1)


CASES = [
    (spaces.Discrete(5), lambda x: reference.Categorical(logits=x)),
    (spaces.Box(-1, 1, (3,)), gaussian),
    (spaces.MultiBinary(4), lambda x: reference.Independent(reference.Bernoulli(logits=x), 1)),
    (
        spaces.MultiDiscrete([3, 3]),
        lambda x: reference.Independent(reference.Categorical(logits=x.reshape(-1, 2, 3)), 1),
    ),
]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("space", "make_reference"), CASES)
def test_each_distribution_agrees_with_pytorchs(space, make_reference, convert):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2, 50, input_size(space))).astype(np.float32)
    p, q = (distribution_for(SpaceLayout(space))(convert(x), None) for x in inputs)
    known_p, known_q = (make_reference(torch.from_numpy(x)) for x in inputs)
    actions = p.sample(rng)
    for ours, known in [
        (p.logp(actions), known_p.log_prob(torch.as_tensor(actions).float())),
        (p.entropy(), known_p.entropy()),
        (p.kl(q), reference.kl_divergence(known_p, known_q)),
        (p.deterministic_sample(), known_p.mode),
    ]:
        np.testing.assert_allclose(np.asarray(ours), known.numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_samples_of_a_nest_follow_its_probabilities(convert):
    parts = (spaces.MultiBinary((2, 2)), spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]))
    space = spaces.Dict(
        z=spaces.Discrete(3, start=-1), a=spaces.Tuple(parts), m=spaces.Box(-99, 99, (1, 2))
    )
    layout, rng = SpaceLayout(space), np.random.default_rng(0)
    torch.manual_seed(0)
    row = rng.normal(size=sum(map(input_size, layout.leaves))).astype(np.float32)
    distribution = distribution_for(layout)(convert(np.tile(row, (40_000, 1))), None)
    actions = distribution.sample(rng)
    for leaf, values in zip(layout.leaves, tree.flatten(actions), strict=True):
        assert all(leaf.contains(value.astype(leaf.dtype)) for value in np.asarray(values[:50]))
    # The mean surprise of true samples is the entropy.
    surprise = -np.asarray(distribution.logp(actions))
    assert abs(surprise.mean() - float(distribution.entropy()[0])) < 4 * surprise.std() / 200


@pytest.mark.parametrize(
    "name",
    "abs exp tanh relu elu silu sigmoid softplus mean sum_last argmax log_softmax to_int".split(),  # noqa: SIM905
)
def test_ops_agree_between_numpy_and_pytorch(name):
    x = 5 * np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    op = getattr(ops, name)
    np.testing.assert_allclose(op(x), op(torch.from_numpy(x)).numpy(), rtol=1e-5, atol=1e-6)


def test_convolutions_agree_between_numpy_and_pytorch():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(2, 3, 9, 8), (4, 3, 3, 2), (4,)]]
    np.testing.assert_allclose(ops.conv2d(*arrays, 2), ops.conv2d(*map(torch.tensor, arrays), 2))


def test_ops_take_keywords_defaults_and_negative_axes_in_numpy():
    grid = np.arange(6.0).reshape(2, 3)
    assert [part.tolist() for part in ops.unstack(grid, axis=-1)] == [[0, 3], [1, 4], [2, 5]]
    assert ops.clip(grid, high=2, low=1).tolist() == [[1, 1, 2], [2, 2, 2]]
    assert ops.normal_like(grid).shape == (2, 3)
