import pytest
import torch

from packing import pack
from specdecode_kernels.cpu.kernels import CpuKernels
from specdecode_kernels.interface import Norm
from specdecode_kernels.specs import SILU

DTYPES = [torch.float32, torch.bfloat16, torch.float16, "int8", "w8a8_int8"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_matches_the_reference_on_awkward_shapes(native, reference, dtype, gated):
    for rows, outputs, inputs in [
        (1, 1, 1),
        (2, 17, 3),
        (7, 33, 65),
        (13, 100, 31),
        (40, 259, 130),
        (3, 20, 777),
        (201, 9, 10),
    ]:
        weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
        bias, x = torch.randn(len(weight)), torch.randn(rows, inputs)
        extras = {"norm": Norm(torch.randn(inputs), 1e-5), "residual": torch.randn(rows, outputs)}
        if dtype == "w8a8_int8":  # A norm's last bit could round an input the other way.
            del extras["norm"]
        for packing, arguments in [({}, {}), ({"bias": bias}, extras)]:
            ours, theirs = (
                pack(kernels, weight, dtype, gated=gated, **packing)(x, **arguments)
                for kernels in (native, reference)
            )
            tolerance = 5e-4 if dtype == "int8" else 1e-4  # Its inputs are rounded to 16 bits.
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_has_the_same_bits_in_any_batch(kernels, dtype):
    linear = pack(kernels, torch.randn(600, 200), dtype, gated=True)
    x, norm = torch.randn(29, 200), Norm(torch.randn(200), 1e-5)
    whole = linear(x, norm=norm)
    for rows in range(1, 15):
        assert torch.equal(linear(x[rows : 2 * rows], norm=norm), whole[rows : 2 * rows])


def test_the_thread_count_changes_no_bit():
    weight, x = torch.randn(900, 700), torch.randn(50, 700)
    one, many = (CpuKernels(threads).pack(weight, torch.bfloat16)(x) for threads in (1, 3))
    assert torch.equal(one, many)


@pytest.mark.parametrize("source", DTYPES[:3], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_packing_rounds_as_torch_does(native, source, dtype):
    weight = (torch.randn(70, 45) * torch.logspace(-9, 4, 45)).to(source)
    ids = torch.tensor([69, 0, 33, 33, 16])
    assert torch.equal(pack(native, weight, dtype).rows(ids), weight.to(dtype)[ids].float())


@pytest.mark.parametrize("kind", DTYPES[3:])
def test_int8_keeps_each_weight_within_half_a_step(kernels, kind):
    weight = torch.randn(40, 50) * torch.logspace(-3, 3, 40)[:, None]
    weight[7] = 0
    error = (pack(kernels, weight, kind).rows(torch.arange(40)) - weight).abs()
    assert (error <= weight.abs().amax(1, keepdim=True) / 253).all()


def test_int8_sums_do_not_overflow_at_the_extremes(native):
    linear = pack(native, torch.ones(3, 4096), "int8")
    out = linear(torch.tensor([[1.0], [-1e30], [0.0]]).repeat(1, 4096))
    torch.testing.assert_close(out[:, 0], torch.tensor([4096, -4096e30, 0]))


def test_w8a8_pairs_do_not_saturate_at_the_extremes(native, reference):
    """Each pair of inputs is split in every way, and meets the largest weights."""
    weight = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]]).repeat(1, 128)
    first = torch.arange(-254, 255) / 2
    x = torch.stack([first, 127 - first.abs()], 1).repeat(1, 128)
    x = torch.cat([x, -x, torch.full((1, 256), 127.0)])
    ours, theirs = (pack(kernels, weight, "w8a8_int8")(x) for kernels in (native, reference))
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0)


def test_w8a8_rounds_inputs_to_within_a_percent_or_two_beside_an_outlier(kernels):
    weight, x = torch.randn(64, 1024), torch.randn(4, 1024)
    weight[:, :128], x[:, 5] = 0, 1e6
    linear = pack(kernels, weight, "w8a8_int8")
    rounded, exact = linear(x), x @ linear.rows(torch.arange(64)).T
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.02


def test_an_outlier_blurs_only_its_own_block_of_int8_inputs(native, reference):
    weight, x = torch.randn(8, 1024), torch.randn(1, 1024)
    weight[:, :256], x[0, 5] = 0, 1e6
    ours, theirs = (pack(kernels, weight, "int8")(x) for kernels in (native, reference))
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_faulty_input_spoils_its_own_row_alone(native, dtype, fault):
    x = torch.randn(3, 300)
    x[1, 270] = fault
    finite = pack(native, torch.randn(20, 300), dtype)(x).isfinite()
    assert finite.all(1).tolist() == finite.any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fusions_change_no_bit(kernels, dtype):
    weight, bias = torch.randn(2 * 37, 300) / 17, torch.randn(2 * 37)
    x, residual, norm = torch.randn(5, 300), torch.randn(5, 37), Norm(torch.randn(300), 1e-5)
    fused = pack(kernels, weight, dtype, bias=bias, gated=True)(x, norm=norm, residual=residual)
    plain = pack(kernels, weight, dtype, bias=bias)
    gate, up = plain(kernels.rms_norm(x, norm)).chunk(2, 1)
    assert torch.equal(fused, kernels.act_and_mul(gate, up, SILU) + residual)


def test_rms_norm_matches_the_reference(native, reference):
    x, norm = torch.randn(5, 77), Norm(torch.randn(77), 1e-6)
    torch.testing.assert_close(native.rms_norm(x, norm), reference.rms_norm(x, norm))


def test_no_rows_give_no_rows(kernels):
    assert kernels.pack(torch.randn(5, 3), torch.float32)(torch.empty(0, 3)).shape == (0, 5)


def test_tensors_that_the_kernels_would_misread_are_refused(native):
    linear = native.pack(torch.randn(8, 6), torch.bfloat16)
    for x in (torch.randn(2, 5), torch.randn(2, 6).double(), torch.randn(6, 2).T):
        with pytest.raises(ValueError, match="expected a contiguous"):
            linear(x)
    with pytest.raises(IndexError, match="token id 8"):
        linear.rows(torch.tensor([8]))
