"""A program in C gives what PyTorch gives, for any shapes, strides and values."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rollflow.backends.torch.native import toolchain
from rollflow.backends.torch.native.program import Program
from rollflow.backends.torch.native.tracing import Trace
from rollflow.learning import compile_schedule
from tests.helpers import make_worker, run_python

ODD_VALUES = [np.nan, np.inf, -np.inf, 0.0, 100.0, -100.0, 88.5, 1e-20]
POINTWISE = [
    *(torch.abs, torch.exp, torch.log, torch.neg, torch.reciprocal, torch.relu, torch.sqrt),
    *(torch.sigmoid, torch.tanh, F.silu, F.softplus, F.elu, torch.square, torch.isfinite),
    lambda x: x.clamp(-0.5, 0.25),
    lambda x: x.clamp(min=x[:1]),
    lambda x: x.masked_fill(x > 0.1, -2),
    lambda x: x.maximum(x[0]) - 2 * x.minimum(x[:, :1]),
    lambda x: torch.where((x > 0) & ~(x > 1) | (x < -1), x, 0.5),
    lambda x: (x > 0) + (x > 1),
    lambda x: (x > 0).long() * 3 / 2 + (x > 0).byte().sub(1),
    lambda x: (x > 0).long() < 0.5,
    lambda x: x.abs() ** 0.7 + 0.9 ** x.double().clamp(-3, 3),
    lambda x: torch.div(x, 0.3, rounding_mode="floor"),
]
ALONG_AN_AXIS = [
    *(torch.sum, torch.mean, torch.amax, torch.amin, torch.argmax, torch.logsumexp, torch.cumsum),
    *(torch.softmax, torch.log_softmax),
    lambda x, dim: x.sum(dim, keepdim=True) + x.sum() + x.max() + x.min(),
    lambda x, dim: x.max(dim).values,
    lambda x, dim: x.norm(dim=dim),
    lambda x, dim: (x > 0).all(dim) ^ (x > 0).any(dim),
    lambda x, dim: (x > 0).sum(dim),
    lambda x, dim: torch.cat([x, 2 * x[:, :]], dim),
    lambda x, dim: torch.stack([x, x.exp()], dim),
]


def compiled(function, *inputs):
    examples = [tensor.clone() for tensor in inputs]
    program = Program(Trace(function, examples), examples)
    program.wait()
    return program


def assert_agrees(function, make_inputs, rounds=2):
    """Traced on some inputs, it gives the results and the in-place changes of others."""
    program = compiled(function, *make_inputs())
    for seed in range(rounds):
        inputs = make_inputs()
        own = [tensor.clone() for tensor in inputs]
        program.bind(own)
        torch.manual_seed(seed)
        program.run()
        torch.manual_seed(seed)
        expected = [*function(*inputs), *inputs]
        for place, actual in enumerate([*map(torch.tensor, program.outputs), *own]):
            wanted = expected[place].detach()
            message = lambda text, place=place: f"Result {place}: {text}"  # noqa: E731
            torch.testing.assert_close(
                actual, wanted, rtol=1e-4, atol=1e-4, equal_nan=True, msg=message
            )
    return program


def floats(rng, *shape, odd=False):
    values = rng.normal(size=shape)
    if odd:
        values = np.where(rng.random(shape) < 0.1, rng.choice(ODD_VALUES, shape), values)
    return torch.tensor(values, dtype=torch.float32)


@pytest.mark.parametrize("odd", [False, True])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.permute(2, 0, 1)[1::2, :, 1:], lambda x: x[:, :1]]
)
def test_each_operator_agrees_on_any_view_and_on_values_that_are_not_finite(view, odd):
    def function(whole):
        x = view(whole)
        return [f(x) for f in POINTWISE] + [f(x, dim) for f in ALONG_AN_AXIS for dim in (0, -1)]

    rng = np.random.default_rng(0)
    assert_agrees(function, lambda: [floats(rng, 5, 3, 37, odd=odd)], rounds=20)


def test_products_of_any_size_and_order():
    rng = np.random.default_rng(0)
    sizes = [(1, 1, 1), (6, 256, 16), (7, 257, 33), *rng.integers(1, 70, (12, 3)).tolist()]

    def function(*flat):
        triples = zip(flat[::3], flat[1::3], flat[2::3], strict=True)
        return [y for a, b, c in triples for y in (a @ b, b.T @ a.T, F.linear(a, b.T, c))]

    def inputs():
        shapes = (shape for m, k, n in sizes for shape in ((m, k), (k, n), (n,)))
        return [floats(rng, *shape) for shape in shapes]

    assert not assert_agrees(function, inputs).torch_calls


def test_gradients_agree():
    def function(x, weight, rows):
        weight, found = weight.detach().requires_grad_(), []
        for activation in (torch.tanh, torch.relu, torch.sigmoid, F.softplus, F.silu, F.gelu):
            hidden = activation(F.layer_norm(x.index_select(0, rows) @ weight, (5,)))
            chosen = hidden.log_softmax(-1).gather(1, rows[:, None] % 5)[:, 0]
            loss = (chosen * hidden.softmax(0)[:, 1]).mean() + hidden[:, 2:].abs().amax()
            loss = loss + F.mse_loss(hidden, F.one_hot(rows % 5, 5).float())
            found += torch.autograd.grad(loss, weight)
        return found

    rng = np.random.default_rng(0)
    assert_agrees(
        function, lambda: [floats(rng, 9, 4), floats(rng, 4, 5), torch.tensor(rng.permutation(9))]
    )


@pytest.mark.parametrize("seed", range(6))
def test_merged_and_reordered_loops_keep_every_read_and_write_in_order(seed):
    steps = [
        lambda a, b: a + b,
        lambda a, b: (a * b).tanh(),
        lambda a, b: a.T,
        lambda a, b: a - b.mean(),
        lambda a, b: a.mul_(0.5),
        lambda a, b: a.copy_(b.clone()),
        lambda a, b: a.add_(b.sum(0).sigmoid()),
        lambda a, b: a[1:3].sub_(b[0].clone()).sum() * 0.1 + b,
        lambda a, b: a[2].zero_() + b,
        lambda a, b: (a @ b).clamp(-1, 1),
        lambda a, b: a + torch.randn_like(b),
        lambda a, b: torch.tensor(1.0).add_(a[0, 0]) + b.roll(1, 0),
    ]
    rng = np.random.default_rng(seed)
    script = rng.integers(0, [len(steps), 4, 4, 4], (60, 4)).tolist()

    def function(*inputs):
        values = list(inputs)
        for step, first, second, target in script:
            values[target] = steps[step](values[first], values[second])
        return values[:2]

    assert_agrees(function, lambda: [floats(rng, 9, 9) for _ in range(4)])


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    x, rows = torch.zeros(3, 2), torch.tensor([0, 1])
    program = compiled(lambda x, rows: [x.index_select(0, rows)], x, rows)
    program.bind([x, torch.tensor([0, index])])
    with pytest.raises(IndexError):
        program.run()
    with pytest.raises(ValueError, match="other shapes"):
        program.bind([torch.zeros(2, 2), rows])


@pytest.mark.parametrize("seed", range(4))
def test_any_number_of_threads_gives_the_same_bits(seed):
    rng = np.random.default_rng(seed)
    rows, width = rng.integers(600, 900), rng.integers(60, 300)
    inputs = floats(rng, rows, width), floats(rng, width, width) / 10, floats(rng, width)

    def function(x, weight, bias):
        hidden = torch.addmm(bias, x, weight.T).tanh()
        return [hidden, hidden.T @ x, 1e-30 * hidden * 1e-9]

    program = assert_agrees(function, lambda: inputs, rounds=1)
    expected = [output.copy() for output in program.outputs]
    for threads in (2, 3, 7):
        for output in program.outputs:
            output.fill(np.nan)
        program.run(threads)
        np.testing.assert_equal(program.outputs, expected)
    assert (torch.full([100_000], 1e-30) * 1e-9).all(), "PyTorch's threads keep subnormal numbers"


OUTSIDE = torch.zeros(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x * x.tolist()[0],
        lambda x: OUTSIDE.add_(x),
        lambda x: torch.add(x, 1, out=OUTSIDE),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: torch.as_tensor(data=[[x[0]]]),
        lambda x: x.new_tensor((x[0],)),
        lambda x: torch.FloatTensor([x[0]]),
    ],
)
def test_what_one_run_cannot_stand_for_is_refused(function):
    with pytest.raises(RuntimeError, match="a tensor"):
        Trace(lambda x: [function(x)], [torch.ones(3)])
    assert not OUTSIDE.any()


def test_runs_with_other_numbers_share_a_library_and_a_damaged_one_is_made_again(tmp_path):
    script = """
        import sys, torch
        from tests.policies.test_native import compiled
        program = compiled(lambda x: [x * float(sys.argv[1])], x := torch.ones(1))
        program.bind([x])
        program.run()
        print(*program.outputs[0])
    """
    assert run_python(script, 2, ROLLFLOW_CACHE_DIR=str(tmp_path)) == "2.0\n"
    [library] = (tmp_path / "steps").iterdir()
    library.write_bytes(library.read_bytes()[:5000])
    assert run_python(script, 3, ROLLFLOW_CACHE_DIR=str(tmp_path)) == "3.0\n"
    assert list((tmp_path / "steps").iterdir()) == [library] and library.stat().st_size > 5000


def test_the_cache_may_be_deleted_while_a_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLFLOW_CACHE_DIR", str(tmp_path))
    for size in (1001, 1002):
        assert_agrees(lambda x: [x.tanh()], lambda size=size: [torch.ones(size)])
        shutil.rmtree(tmp_path / "steps")


def test_tanh_keeps_its_digits_near_zero():
    x = torch.logspace(-12, 1, 500)
    program = assert_agrees(lambda x: [x.tanh()], lambda: [x])
    np.testing.assert_allclose(program.outputs[0], x.tanh(), rtol=1e-5)


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "steps").mkdir()
    monkeypatch.setenv("ROLLFLOW_CACHE_DIR", str(tmp_path))
    assert toolchain._cache_folder() == tmp_path / "steps"
    (tmp_path / "steps").chmod(0o777)
    assert tmp_path not in toolchain._cache_folder().parents


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_many_environments_are_sampled_as_numpy_samples_them(env):
    workers = [make_worker(env, length=28, num_envs=300, compile=c) for c in (False, "auto")]
    for scale in (1, 3):
        for worker in workers:
            policy = worker.get_policy()
            policy.set_weights({name: scale * w for name, w in policy.get_weights().items()})
        batch = workers[1].sample()
        outputs, values = workers[0].get_policy().compute_outputs(batch)
        np.testing.assert_allclose(batch["action_dist_inputs"], outputs, atol=1e-4)
        np.testing.assert_allclose(batch["vf_preds"], values, atol=1e-4)
    assert all(forward._passes for forward in policy.model_runner.compiled)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_long_run_samples_a_few_environments_as_numpy_does(env):
    worker = make_worker(env, length=20, num_envs=3, compile=True)
    policy = worker.get_policy()
    worker.learn_on_batch(worker.sample())
    assert not any(forward._passes for forward in policy.model_runner.compiled)
    for gives_new_memory in (False, True, False):
        if gives_new_memory:
            for weight in policy.model.parameters():
                weight.data = 2 * weight.data
        batch = worker.sample()
        outputs, values = policy.compute_outputs(batch)
        np.testing.assert_allclose(batch["action_dist_inputs"], outputs, atol=1e-4)
        np.testing.assert_allclose(batch["vf_preds"], values, atol=1e-4)
        worker.learn_on_batch(batch)
    assert all(forward._passes for forward in policy.model_runner.compiled)


def test_auto_starts_the_compiler_early_and_switches_at_a_fixed_step(monkeypatch):
    monkeypatch.setitem(compile_schedule.EAGER_STEPS, "native", 6)
    sources, start = [], toolchain.start_building
    monkeypatch.setattr(
        toolchain, "start_building", lambda text: sources.append(text) or start(text)
    )
    worker = make_worker()
    batch, seen = worker.sample(), []
    for _ in range(8):
        worker.learn_on_batch(batch)
        seen.append((len(sources), worker.get_policy().learner.compilations))
    assert seen == [(0, 0), *[(1, 0)] * 5, (2, 1), (2, 1)]
    assert sources[0] == sources[1]
