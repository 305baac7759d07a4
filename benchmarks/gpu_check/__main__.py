"""Every check that needs a GPU. Run it as `make gpu-check`; see docs/gpu.md.

It needs torch, Triton and transformers, but no network, no weights and no installing.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_SECTIONS = "kernels", "tokens", "speed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="tiny shapes, under the interpreter")
    parser.add_argument("--only", choices=_SECTIONS, help="one section")
    arguments = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = str(int(arguments.cpu))  # Read as Triton is imported.
    sys.path += [str(_ROOT / name) for name in ("control", "kernels", "runtime", "tests/support")]

    import torch
    import triton

    if not arguments.cpu and not torch.cuda.is_available():
        raise SystemExit("no GPU is visible; `make gpu-check FLAGS=--cpu` tries the script alone")
    device = torch.device("cpu") if arguments.cpu else torch.device("cuda", 0)
    name = "Triton's interpreter" if arguments.cpu else torch.cuda.get_device_name()
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}")
    torch.set_grad_enabled(False)

    failures: list[str] = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-check-")))
        if arguments.cpu:
            from interpreter import faithful_interpreter

            stack.enter_context(faithful_interpreter())
        for section in [arguments.only] if arguments.only else _SECTIONS:
            print(f"\n## {section}", flush=True)
            started = time.monotonic()
            try:
                failures += importlib.import_module(f"check_{section}").check(device, folder)
            except Exception as error:  # GPU time is scarce, so the other sections still run.
                traceback.print_exc()
                failures.append(f"{section} stopped with {error!r}")
            print(f"({time.monotonic() - started:.0f} s)", flush=True)
    print("", *(f"FAILED: {failure}" for failure in failures), sep="\n")
    print("gpu-check", "failed" if failures else "passed")
    raise SystemExit(bool(failures))


main()
