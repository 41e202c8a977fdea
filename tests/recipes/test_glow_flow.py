import copy
import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from onward.recipes.glow.layers import (
    ActNorm,
    Convolution,
    Coupling,
    Logit,
    LuMixing,
    Mixing,
    Reordering,
    measuring,
)
from onward.recipes.glow.models import DualGlow, Flow, GlowModel, flattened, standard_normal
from onward.recipes.glow.pixels import augmented, bits_per_dimension, dequantised, quantised
from onward.recipes.glow.settings import GlowSettings

FLOWS = {
    "convolution": ([1, 4, 4], {}),
    "lu": ([3, 4, 4], {"mixing": "lu", "logit": 0.01}),
    "reverse": ([1, 4, 8], {"mixing": "reverse", "coupling": "additive", "learn_top": False}),
    "shuffle": ([1, 4, 4], {"mixing": "shuffle", "depth": [1, 3]}),
    "volumes": ([1, 4, 4, 4], {"volumes": True}),
}


def settings_of(**given):
    return GlowSettings(**{"train": Path("x"), "levels": 2, "depth": 2, "width": 4} | given)


def perturbed(module):
    """Fresh zero convolutions would pass most of these tests whatever the code did."""
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return module


def log_det_of(function, x):
    jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True)
    return torch.linalg.slogdet(jacobian.reshape(x.numel(), x.numel()))[1]


def image(shape, count=1):
    return torch.rand(count, *shape, dtype=torch.float64) - 0.5


@pytest.mark.parametrize("sides", [2, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda sides: ActNorm(4, sides),
        lambda _: Mixing(4),
        lambda _: LuMixing(4),
        lambda _: Reordering(torch.tensor([2, 0, 3, 1])),
        lambda sides: Coupling(4, 5, sides, is_affine=True),
        lambda sides: Coupling(4, 5, sides, is_affine=False),
        lambda _: Logit(0.01),
    ],
    ids=["actnorm", "convolution", "lu", "reordering", "affine", "additive", "logit"],
)
def test_each_layer_inverts_and_has_the_jacobians_log_determinant(make, sides):
    layer, x = perturbed(make(sides)), image([4, 3, *[2] * (sides - 1)])

    y, log_det = layer(x)

    assert not torch.allclose(x, y)
    torch.testing.assert_close(layer.invert(y), x, rtol=0, atol=1e-12)
    torch.testing.assert_close(log_det.sum(), log_det_of(lambda x: layer(x)[0], x), rtol=0, atol=1e-10)


@pytest.mark.parametrize("kind", FLOWS)
def test_the_whole_flow_inverts_and_its_density_is_the_change_of_variables(kind):
    shape, given = FLOWS[kind]
    model, x, label = perturbed(GlowModel(shape, 3, settings_of(**given))), image(shape), torch.tensor([1])

    encoded = model(x, label)

    noise = flattened(encoded.standardised)
    log_det = log_det_of(lambda x: flattened(model(x, label).standardised), x)
    expected = -torch.distributions.Normal(0, 1).log_prob(noise).sum() - log_det
    torch.testing.assert_close(encoded.nats[0], expected, rtol=0, atol=1e-9)
    torch.testing.assert_close(model.decode(model.flow.unflattened(noise), label), x, rtol=0, atol=1e-10)
    assert encoded.nats != model(x, label + 1).nats


def test_the_conditional_density_is_the_change_of_variables_given_the_observed():
    settings = settings_of(train=[Path("a"), Path("b")], mode="conditional", condition="number")
    model = perturbed(DualGlow([[3, 4, 4], [1, 4, 4]], 0, settings))
    observed, x, age = image([3, 4, 4]), image([1, 4, 4]), torch.tensor([0.5])

    _, encoded = model(observed, x, age)

    log_det = log_det_of(lambda x: flattened(model(observed, x, age)[1].standardised), x)
    expected = -torch.distributions.Normal(0, 1).log_prob(flattened(encoded.standardised)).sum() - log_det
    torch.testing.assert_close(encoded.nats[0], expected, rtol=0, atol=1e-9)
    likeliest = model.predict(observed, age, 0)
    assert flattened(model(observed, likeliest, age)[1].standardised).abs().max() < 1e-10
    assert not torch.allclose(likeliest, model.predict(observed, age + 1, 0))
    assert not torch.allclose(likeliest, model.predict(-observed, age, 0))


def test_the_lu_form_starts_as_the_plain_one():
    matrices = [(torch.manual_seed(0), kind(6).matrix())[1] for kind in (Mixing, LuMixing)]

    torch.testing.assert_close(*matrices, rtol=0, atol=1e-5)


def test_a_convolution_equals_one_over_the_padded_input_and_its_edge_channel():
    layer, x = perturbed(Convolution(2, 3, 3, 2)), image([2, 4, 5], 2)
    padded = torch.cat([functional.pad(x, [1] * 4), functional.pad(x[:, :1] * 0, [1] * 4, value=1)], dim=1)

    expected, _ = layer.norm(functional.conv2d(padded, torch.cat([layer.weight, layer.edge], dim=1)))

    torch.testing.assert_close(layer(x), expected)


@torch.no_grad()
def test_after_measuring_every_actnorm_gives_mean_0_and_std_1_on_that_batch():
    model, x, seen = GlowModel([1, 8, 8], 0, settings_of()).double(), image([1, 8, 8], 16) * 0.1 + 0.3, []
    with measuring(model):
        model(x)
    for step in (step for level in model.flow.levels for step in level):
        step.norm.register_forward_hook(lambda _, __, out: seen.append(out[0]))
        for convolution in (step.coupling.first, step.coupling.middle):
            convolution.register_forward_hook(lambda _, __, out: seen.append(out.clone()))
    before = copy.deepcopy(model.state_dict())

    model(x), torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    assert len(seen) == 12
    for out in seen:
        std, mean = torch.std_mean(out, dim=(0, 2, 3), correction=0)
        assert (std - 1).abs().max() < 1e-3 and mean.abs().max() < 1e-9


def test_the_published_shapes_and_figures():
    flow = Flow([3, 32, 32], settings_of(levels=3, depth=1, mixing="reverse", coupling="additive"))
    torch.manual_seed(0)
    x = dequantised(torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8), 8)

    bits = bits_per_dimension(flow.encode(x, standard_normal).nats, x, 8)

    assert flow.shapes == [(6, 16, 16), (12, 8, 8), (48, 4, 4)]
    assert bits.mean().item() == pytest.approx(9.386, abs=1e-3)
    assert Coupling(2, 4, 2, True)(torch.ones(1, 2, 1, 1))[0][0, 1].item() == pytest.approx(
        1 / (1 + math.exp(-2))
    )


@pytest.mark.parametrize("bits", [1, 5, 8])
def test_dequantising_fills_each_bin_and_is_undone(bits):
    pixels = torch.arange(256, dtype=torch.uint8)

    x = dequantised(pixels, bits)

    kept = pixels // 2 ** (8 - bits)
    assert ((kept / 2**bits <= x + 0.5) & (x + 0.5 <= (kept.int() + 1) / 2**bits)).all()
    assert torch.equal(quantised(dequantised(pixels, bits, has_noise=False), bits), kept * 2 ** (8 - bits))


@pytest.mark.parametrize("is_affine", [False, True])
def test_both_of_a_pair_are_moved_alike(is_affine):
    torch.manual_seed(1)
    pixels = torch.randint(256, (3, 40, 40), dtype=torch.uint8)

    moved, negative = augmented([pixels, 255 - pixels], is_affine)

    assert torch.equal(moved, 255 - negative) and not torch.equal(moved, pixels)


class OnMps(torch.Tensor):
    """Lacks float64, as Apple's device does, until it is moved to the CPU."""

    is_mps = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        with torch._C.DisableTorchFunctionSubclass():
            assert getattr(result, "dtype", None) is not torch.float64
        return result


def test_mixing_needs_no_float64_on_mps_and_gives_the_same_bytes():
    mixing, x = Mixing(4), torch.randn(2, 4, 2, 2)
    weight = torch.randn(4, 4, requires_grad=True)
    del mixing.weight

    def results(kind):
        mixing.weight = weight.as_subclass(kind)
        y, log_det = mixing(x)
        return y, log_det, mixing.invert(y), *torch.autograd.grad(log_det, weight)

    assert all(map(torch.equal, results(OnMps), results(torch.Tensor)))
