"""Writes prompts of one domain for `specdecode train-draft`: tasks made of the docstrings in this
Python's standard library (by the Python authors, under the PSF licence).

No module gives tasks to both files, so the second holds prompts that a draft has never seen.
"""

import ast
import json
import random
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import typer

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}
_UNSEEN_PROMPTS = 48


def _tasks(path: Path) -> Iterator[tuple[str, str]]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
            summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
            if 30 <= len(summary) <= 160 and ">>>" not in summary:
                arguments = ", ".join(a.arg for a in node.args.args if a.arg not in ("self", "cls"))
                yield summary, f"Write a Python function {node.name}({arguments}). {summary}"


def main(training: Path, unseen: Path) -> None:
    warnings.simplefilter("ignore")
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(p for p in root.rglob("*.py") if not _SKIPPED & set(p.relative_to(root).parts))
    random.Random(0).shuffle(files)
    summaries: set[str] = set()
    prompts: dict[Path, list[str]] = {training: [], unseen: []}
    for file in files:
        tasks = {summary: task for summary, task in _tasks(file) if summary not in summaries}
        summaries |= set(tasks)
        if len(prompts[unseen]) < _UNSEEN_PROMPTS:
            prompts[unseen] += list(tasks.values())[:1]
        else:
            prompts[training] += tasks.values()
    for path, tasks_of_file in prompts.items():
        path.write_text("".join(json.dumps({"prompt": task}) + "\n" for task in tasks_of_file))
        print(f"{path}: {len(tasks_of_file)} prompts")


if __name__ == "__main__":
    typer.run(main)
