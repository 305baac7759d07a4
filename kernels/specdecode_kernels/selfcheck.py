"""A quick comparison of a back end with the reference, run at start-up."""

import torch
from torch import Tensor

from specdecode_kernels.interface import (
    AttentionLayer,
    Draws,
    Heads,
    Kernels,
    Layout,
    Norm,
    Routing,
)
from specdecode_kernels.reference.kernels import ReferenceKernels

_WIDTH, _HEAD_DIM = 72, 64


def find_mismatch(kernels: Kernels) -> str | None:
    """The name of the first operation that disagrees with the reference."""
    expected = _exercise(ReferenceKernels(kernels.device))
    for name, result in _exercise(kernels).items():
        if not torch.allclose(result.float(), expected[name].float(), rtol=1e-3, atol=1e-3):
            return name
    return None


def _exercise(kernels: Kernels) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(kernels.device)

    def integers(*values: object) -> Tensor:
        return torch.tensor(values, device=kernels.device)

    x, norm = random(5, _WIDTH), Norm(random(_WIDTH), 1e-5)
    results = {"rms_norm": kernels.rms_norm(x, norm)}
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int8):
        linear = kernels.pack(random(100, _WIDTH) / 8, dtype, bias=random(100), gated=True)
        results[f"linear in {dtype}"] = linear(x, norm=norm, residual=random(5, 50))

    experts, weights = kernels.route(random(5, 6), Routing(chosen=2))
    group = kernels.pack_group([random(20, _WIDTH) / 8 for _ in range(6)], torch.bfloat16)
    results |= {"route": experts, "grouped linear": group(x, experts, weights)}

    # Two prompt tokens, then a root with two children.
    layout = Layout(
        positions=integers(0, 1, 2, 3, 3),
        slots=integers(4, 5, 6, 7, 0),
        ancestors=integers(0, 0, 0b001, 0b011, 0b101),
        query_offsets=integers(0, 5),
        kv_lengths=integers(5),
        tree_starts=integers(2),
        page_table=integers([1, 0]),
        page_size=4,
    )
    heads = Heads(4, 2, _HEAD_DIM, random(4, _HEAD_DIM))
    attend = kernels.plan_attention(heads, layout, random(1, 2, 2, 8, _HEAD_DIM))
    results["attention"] = attend(random(5, 8 * _HEAD_DIM), AttentionLayer(0))

    cutoffs = torch.tensor([[0.0, 0.8], [1.0, 0.9], [0.0, 0.01]], device=kernels.device)
    draws = Draws(cutoffs, integers([0, 50], [1, 2], [3, 4]))
    results["choose"], _ = kernels.choose(random(2, 99), draws, count=3)
    return results
