"""Draws the README's chart from `kernelpool bench --json`. Needs matplotlib.

python benchmarks/chart.py bench.json docs/h100.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

report = json.loads(Path(sys.argv[1]).read_text())
rows = report["rows"]
ops = list(dict.fromkeys(row["op"] for row in rows))
pyplot.rcParams["svg.fonttype"] = "none"
figure, axes = pyplot.subplots(figsize=(8, 3.2), layout="constrained")
for row in rows:
    gain = row.get("over_listed") or row["speed_up"]
    axes.plot(gain, ops.index(row["op"]), "o", color="#1f77b4" if gain >= 1 else "#d62728", alpha=0.7)
axes.axvline(1, color="black", linewidth=0.8)
axes.set_xscale("log")
axes.minorticks_off()
ticks = [0.9, 1, 1.25, 1.5, 2, 3, 5, 10]
axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
axes.set_yticks(range(len(ops)), ops)
axes.invert_yaxis()
gpu = report["target"].split("/")[1]
axes.set_title(f"Speed-up over the best peer on an {gpu}; a dot for each shape, losses in red", size=10)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
