"""Print a report's frontier plot as SVG: `python -m benchmarks.frontier runs/job/export/report.json`."""

import sys
from pathlib import Path

from stages.core.io import read_record
from stages.report.plots import plot_pareto_frontier

if __name__ == "__main__":
    print(plot_pareto_frontier(read_record(Path(sys.argv[1]))))
