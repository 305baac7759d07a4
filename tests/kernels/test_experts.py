import pytest
import torch

from packing import pack_group
from specdecode_kernels.interface import Routing

ROUTINGS = [
    Routing(chosen=1),
    Routing(chosen=8, normalize=False),
    Routing(chosen=5, sigmoid=True, scale=2.5, groups=6, kept_groups=2),
    Routing(chosen=4, sigmoid=True, groups=36, kept_groups=9),
]


@pytest.mark.parametrize("routing", ROUTINGS, ids=range(len(ROUTINGS)))
def test_routing_matches_the_reference(native, reference, routing):
    logits, bias = torch.randn(50, 36) * 2, torch.randn(36) / 4 if routing.sigmoid else None
    torch.testing.assert_close(
        native.route(logits, routing, bias), reference.route(logits, routing, bias)
    )


@pytest.mark.parametrize("routing", ROUTINGS, ids=range(len(ROUTINGS)))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_still_names_distinct_experts(kernels, routing, poison):
    experts, _ = kernels.route(torch.full((1, 36), poison), routing)
    assert len(set(experts[0].tolist()) & set(range(36))) == routing.chosen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "int8", "w8a8_int8"], ids=str)
@pytest.mark.parametrize(("tokens", "fan"), [(0, 2), (1, 1), (3, 4), (61, 3)])
def test_the_grouped_matmul_matches_the_reference(native, reference, dtype, tokens, fan):
    ups, downs = torch.randn(7, 2 * 37, 50) / 7, torch.randn(7, 45, 37) / 6
    x, members = torch.randn(tokens, 50), torch.randint(-1, 7, (tokens, fan))
    weights = torch.rand(tokens, fan)

    def mixture(kernels):
        inner = pack_group(kernels, ups, dtype, gated=True)(x, members)
        return inner, pack_group(kernels, downs, dtype)(inner, members, weights)

    tolerance = 1e-3 if dtype == "int8" else 1e-4  # Its inputs are rounded to 16 bits.
    torch.testing.assert_close(mixture(native), mixture(reference), atol=tolerance, rtol=tolerance)


def test_a_token_has_the_same_bits_in_any_batch(kernels):
    group = kernels.pack_group(torch.randn(5, 70, 90), torch.bfloat16)
    x, logits = torch.randn(40, 90), torch.randn(40, 5)

    def mixture(rows):
        return group(x[rows], *kernels.route(logits[rows], Routing(chosen=3, sigmoid=True)))

    for rows in (slice(0, 1), slice(5, 8), slice(11, 40)):
        assert torch.equal(mixture(rows), mixture(slice(None))[rows])


def test_a_matrix_outside_the_group_is_refused(native):
    group = native.pack_group(torch.randn(2, 4, 4), torch.float32)
    with pytest.raises(IndexError, match="matrix 2"):
        group(torch.randn(1, 4), torch.tensor([[2]]))
