"""Time and memory from a file to a typed table, for a model of 7 nodes. Each read is a process of its own.

python benchmarks/reading.py [--rows 1000000]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "node a, b, group, count\nnode t <- a, group\nnode m <- t, b\nnode y <- t, m, a, count"
READ = f"""
import json, resource, sys, time
from dcgl.data.study import join
from dcgl.diagnostics import Log, Source
from dcgl.model.build import build

log = Log()
graph = build(Source("m.dcg", {MODEL!r}), log).graph
start = time.process_time()
table = join(graph, sys.argv[1], log).table
log.stop_if_failed()
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
print(json.dumps([table.size, seconds, peak, sorted({{"pandas", "pyarrow"}} & set(sys.modules))]))
"""


def write(folder: Path, rows: int) -> None:
    import numpy as np
    import polars

    draw = np.random.default_rng(0)
    columns = {name: draw.normal(size=rows) for name in "abmy"}
    columns |= {"t": draw.integers(2, size=rows), "count": draw.poisson(300, rows)}
    frame = polars.DataFrame(columns | {"group": draw.choice(["north", "south", "east"], rows)})
    frame.head(1000).write_csv(folder / "short.csv")
    frame.write_csv(folder / "long.csv")
    gaps = frame.with_columns(y=polars.when(polars.col("b") < 1).then("y"))
    gaps.write_csv(folder / "decimal commas and gaps.csv", separator=";", decimal_comma=True, null_value="NA")
    frame.write_parquet(folder / "long.parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--write", type=Path, help="only write the tables, to this folder")
    options = parser.parse_args()
    if options.write:
        write(options.write, options.rows)
        return
    print("| file | rows | CPU seconds | peak MB of the process | imports |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory starts at its parent's, so the parent stays small.
        subprocess.run([sys.executable, __file__, "--rows", str(options.rows), "--write", folder], check=True)
        for path in sorted(Path(folder).iterdir(), reverse=True):
            printed = subprocess.run([sys.executable, "-c", READ, path], stdout=subprocess.PIPE, check=True).stdout
            rows, seconds, peak, imports = json.loads(printed)
            print(f"| {path.name} | {rows:,} | {seconds:.2f} | {peak:.0f} | {', '.join(imports) or 'none'} |")


if __name__ == "__main__":
    main()
