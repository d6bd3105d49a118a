"""The arguments and options that several commands take."""

from pathlib import Path

import click

from dcgl.parallel import MAX_JOBS

FILE = click.Path(path_type=Path)
model = click.argument("model", type=FILE)
model_output = click.option(
    "-o", "--output", type=FILE, metavar="MODEL", help="The .dcg file to write.  [default: standard output]"
)
data = click.option(
    "--data", type=FILE, metavar="FILE", help="A table to use in place of the one that the model names."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
settings = click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="Set an option, such as seed=1.")
query = click.option(
    "-q",
    "--query",
    "asked",
    multiple=True,
    metavar="EXPR",
    help="Ask this in place of the model's queries. Repeatable.",
)
fit = click.option("--fit", "saved", type=FILE, metavar="FILE", help="Use this saved fit, and fit nothing.")
no_cache = click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
jobs = click.option(
    "-j", "--jobs", type=click.IntRange(1, MAX_JOBS), default=1, metavar="N", help="Work in this many processes."
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Work on the Dask cluster at this address.")
device = click.option("--device", default="cpu", metavar="NAME", help="cpu, or a GPU: cuda or cuda:N.")
weight = click.option("--weight", metavar="COLUMN", help="The column that says how many times each row counts.")
sheet = click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")
encoding = click.option("--encoding", metavar="NAME", help="The encoding of a text file, if it is not UTF-8.")
