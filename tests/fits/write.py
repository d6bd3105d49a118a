"""Writes the saved fit of the present format. Those of earlier formats stay as they are."""

from pathlib import Path

import numpy as np
import pandas as pd

import dcgl
from dcgl.store.archive import FORMAT

ROWS = 40_000
"""A long table gets few replicates, which keeps the file small."""

rng = np.random.default_rng(0)
group, x = rng.random(ROWS) < 0.25, rng.normal(1, 1, ROWS)
t = rng.random(ROWS) < 0.3 + 0.4 * group
y = 2 * t + 0.5 * t * x + rng.normal(0, 1, ROWS)
table = pd.DataFrame({"group": np.where(group, "b", "a"), "x": x, "t": t.astype(int), "y": y})
model = Path(__file__).with_name(f"format_{FORMAT}.dcg")
dcgl.load(model).fit(table).save(model.with_suffix(".fit"))
