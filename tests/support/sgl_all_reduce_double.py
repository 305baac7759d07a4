"""Stands in for sglang-kernel's custom all-reduce, and for the CUDA calls that it rests on.

Device memory is files that the ranks map, so the double follows real addresses, as the kernel does.
"""

import ctypes
import json
import mmap
import sys
import uuid
from contextlib import ExitStack, contextmanager
from enum import Enum
from inspect import signature
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

RECORD = json.loads((Path(__file__).parents[1] / "fixtures/sgl_all_reduce.json").read_text())
_SIGNAL_BYTES = 3456
_ROW_BYTES = 64
_Status = Enum("cudaError_t", ["cudaSuccess", "cudaErrorInvalidValue"])


def _memory(address, size):
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


class _Handle(ctypes.c_char * 64):
    def getPtr(self):  # noqa: N802
        return ctypes.addressof(self)


def _runtime(folder, *, nvlink, opens):
    """As in `cuda.bindings.runtime`, each call gives a status and then its results."""
    names, maps, ok = {}, [], _Status.cudaSuccess

    def mapped(name):
        with (folder / name).open("r+b") as file:
            maps.append(mmap.mmap(file.fileno(), 0))
        address = ctypes.addressof(ctypes.c_char.from_buffer(maps[-1]))
        names[address] = name
        return ok, address

    def allocate(size):
        (folder / (name := uuid.uuid4().hex)).write_bytes(b"\xff" * size)
        return mapped(name)

    def fill(address, value, size):
        ctypes.memset(address, value, size)
        return (ok,)

    def handle_of(address):
        handle = _Handle()
        handle.value = names[address].encode()
        return ok, handle

    def open_handle(handle, flags):
        if not opens or handle.value.decode() in names.values():  # CUDA refuses a process's own.
            return _Status.cudaErrorInvalidValue, None
        return mapped(handle.value.decode())

    return SimpleNamespace(
        cudaError_t=_Status,
        cudaDeviceP2PAttr=SimpleNamespace(
            cudaDevP2PAttrAccessSupported="access", cudaDevP2PAttrNativeAtomicSupported="atomics"
        ),
        cudaIpcMemHandle_t=_Handle,
        cudaIpcMemLazyEnablePeerAccess=1,
        cudaSetDevice=lambda gpu: (ok,),
        cudaDeviceSynchronize=lambda: (ok,),
        cudaDeviceGetP2PAttribute=lambda kind, gpu, peer: (ok, int(kind == "access" or nvlink)),
        cudaMalloc=allocate,
        cudaMemset=fill,
        cudaIpcGetMemHandle=handle_of,
        cudaIpcOpenMemHandle=open_handle,
    )


class _Graph:
    capturing = None

    def __init__(self):
        self.launches = []

    def replay(self):
        for launch in self.launches:
            launch()


@contextmanager
def _capturing(graph, capture_error_mode):
    with patch.object(_Graph, "capturing", graph):
        yield


class _Library:
    __version__ = RECORD["version"]

    def __init__(self, group):
        self.sizes = []
        """Of each call, in bytes."""
        self.states = {}
        """Those that have not been disposed of, by handle."""
        self._group, self._handles = group, count(1)
        for name, parameters in RECORD["operations"].items():
            assert list(signature(getattr(self, name)).parameters) == parameters

    def meta_size(self):
        return _SIGNAL_BYTES

    def init_custom_ar(self, ipc_tensors, rank_data, rank, full_nvlink):
        assert len(ipc_tensors) in RECORD["rank_counts"]
        assert full_nvlink or len(ipc_tensors) == 2, "no kernel would be launched"
        assert not any(_memory(each, _SIGNAL_BYTES).any() for each in ipc_tensors)
        self._signals, self._rank = ipc_tensors, rank
        # The library takes the count of elements for a count of bytes.
        self._table = _memory(rank_data.data_ptr(), rank_data.numel()).view(-1, _ROW_BYTES)
        handle = next(self._handles)
        self.states[handle] = SimpleNamespace(registered={}, captured=0)
        return handle

    def dispose(self, fa):
        del self.states[fa]

    def register_buffer(self, fa, fake_ipc_ptrs):
        assert not _Graph.capturing, "its blocking copy would break the capture"
        assert len(fake_ipc_ptrs) == len(self._signals)
        registered = self.states[fa].registered
        row = registered[fake_ipc_ptrs[self._rank]] = len(registered)
        self._table[row].view(torch.int64)[: len(fake_ipc_ptrs)] = torch.tensor(fake_ipc_ptrs)

    def all_reduce(self, fa, inp, out, reg_buffer, reg_buffer_sz_bytes):
        state = self.states[fa]
        assert (inp.dtype, inp.numel()) == (out.dtype, out.numel())
        assert inp.is_contiguous()
        assert out.is_contiguous()
        assert 0 < inp.nbytes <= reg_buffer_sz_bytes
        assert inp.nbytes % 16 == reg_buffer % 16 == 0
        self.sizes.append(inp.nbytes)
        if _Graph.capturing:
            row, state.captured = len(state.registered) + state.captured, state.captured + 1
            _Graph.capturing.launches.append(lambda: self._launch(inp, out, reg_buffer, row))
        else:
            self._launch(inp, out, reg_buffer, state.registered[reg_buffer])

    def _launch(self, inp, out, staging, row):
        size = inp.nbytes
        ctypes.memmove(staging, inp.data_ptr(), size)
        ctypes.memset(self._signals[self._rank] + _SIGNAL_BYTES, 0xFF, size)  # Its scratch.
        addresses = self._table[row].view(torch.int64)[: len(self._signals)].tolist()
        assert all(addresses), "the kernel would read a row that nobody has filled"
        dist.barrier(self._group.handle)
        parts = [_memory(address, size).view(inp.dtype) for address in reversed(addresses)]
        out.copy_(sum(parts).view(out.shape))
        dist.barrier(self._group.handle)


@contextmanager
def custom_all_reduce(group, folder, *, nvlink=True, opens=True):
    """Gives the library, which is importable inside the block."""
    library = _Library(group)
    modules = {
        "sgl_kernel": library,
        "cuda.bindings.runtime": _runtime(folder, nvlink=nvlink, opens=opens),
    }
    with ExitStack() as stack:
        for name, module in modules.items():  # `patch.dict` would undo other imports too.
            sys.modules[name] = module
            stack.callback(sys.modules.pop, name)
        stack.enter_context(
            patch.multiple(
                torch.cuda,
                CUDAGraph=_Graph,
                graph=_capturing,
                is_current_stream_capturing=lambda: _Graph.capturing is not None,
            )
        )
        yield library
