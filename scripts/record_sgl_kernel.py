"""Prints what a wheel of sglang-kernel says of the operations that the sgl back end calls.

    pip download --no-deps --dest /tmp/wheel sglang-kernel==VERSION
    python scripts/record_sgl_kernel.py /tmp/wheel/*.whl >tests/fixtures/sgl_kernel.json

The wheel is only read, so this needs no GPU.
"""

import ast
import json
import re
import sys
import zipfile
from email import message_from_bytes
from typing import Any

from specdecode_kernels.sgl.kernels import OPERATIONS


def _parameters(function: ast.FunctionDef) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [{"name": each.arg} for each in function.args.args]
    for parameter, default in zip(parameters[::-1], function.args.defaults[::-1], strict=False):
        parameter["default"] = ast.literal_eval(default)
    return parameters


def main(path: str) -> None:
    with zipfile.ZipFile(path) as wheel:
        [name] = [name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")]
        metadata = message_from_bytes(wheel.read(name))
        compiled = wheel.read("sgl_kernel/sm90/common_ops.abi3.so")
        operations = {}
        for node in ast.walk(ast.parse(wheel.read("sgl_kernel/__init__.py"))):
            if not isinstance(node, ast.ImportFrom) or not node.module:
                continue
            for name in sorted({alias.name for alias in node.names} & set(OPERATIONS)):
                module = ast.parse(wheel.read(node.module.replace(".", "/") + ".py"))
                functions = {
                    each.name: each for each in module.body if type(each) is ast.FunctionDef
                }
                # An exported function may have lost its kernel, so both must be there.
                if schema := re.search(rb"\0(%s\(Tensor[^\0]*)" % name.encode(), compiled):
                    parameters = _parameters(functions[name])
                    operations[name] = {"parameters": parameters, "schema": schema[1].decode()}
    record = {
        "version": metadata["Version"],
        "requires": metadata.get_all("Requires-Dist"),
        "operations": operations,
    }
    print(json.dumps(record, indent=1))


if __name__ == "__main__":
    main(sys.argv[1])
