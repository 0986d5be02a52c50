"""python -m benchmarks.gate [PART]..."""

from benchmarks.gate import engines, reports
from benchmarks.parts import command_for

PARTS = (
    engines.cost,
    engines.healthy,
    engines.shipped_in_ollama,
    engines.shipped_in_llama_cpp,
    engines.shipped_in_libraries,
    engines.shipped_with_tools,
    reports.regression,
    reports.curl_lines,
)

command_for("gate", PARTS, 3061)()
