"""Triton kernels for NVIDIA GPUs from sm_80 on. With TRITON_INTERPRET=1 they run on a CPU."""
