"""Measures and compares OpenAI-compatible servers. It needs no extra.

results = asyncio.run(measure([Target("plain", url_a), Target("draft", url_b)], workload))
speed_up = summarize(results).overall["draft"].decode_speedup.median
"""

from specdecode_runtime.bench.client import BenchError, Target
from specdecode_runtime.bench.report import print_summary
from specdecode_runtime.bench.runs import Results, Run, Workload, measure
from specdecode_runtime.bench.summary import Figures, Ratio, Summary, summarize

__all__ = [
    "BenchError",
    "Figures",
    "Ratio",
    "Results",
    "Run",
    "Summary",
    "Target",
    "Workload",
    "measure",
    "print_summary",
    "summarize",
]
