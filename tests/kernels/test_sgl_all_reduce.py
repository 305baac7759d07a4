"""The table of sglang-kernel's all-reduce, on one rank whose peer's input never changes."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from sgl_all_reduce_double import custom_all_reduce
from specdecode_kernels.sgl import all_reduce


def test_graphs_can_be_recorded_again_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(all_reduce, "_TABLE_ROWS", 4)
    monkeypatch.setattr(dist, "barrier", lambda handle: None)
    with custom_all_reduce(SimpleNamespace(handle=None), tmp_path) as library:
        own, peer = torch.zeros(2, all_reduce.shared_bytes(library), dtype=torch.uint8)
        peer[-all_reduce.MAX_BYTES :].view(torch.float32).fill_(100)
        addresses = own.data_ptr(), peer.data_ptr()
        custom = all_reduce.CustomAllReduce(library, addresses, 0, torch.device("cpu"))

        # With three calls in a graph, the table ends both inside graphs and between them.
        inputs = torch.arange(7 * 3 * 4.0).view(7, 3, 4)
        sums, graphs = torch.zeros_like(inputs), [torch.cuda.CUDAGraph() for _ in inputs]
        for graph, xs, outs in zip(graphs, inputs, sums, strict=True):
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                for x, out in zip(xs, outs, strict=True):
                    custom(x, out)
        for graph in graphs:
            graph.replay()
        custom(torch.ones(4), eager := torch.zeros(4))

    assert torch.equal(sums, inputs + 100)
    assert eager.tolist() == [101] * 4
    assert len(library.states) == 2
