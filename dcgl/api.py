"""The Python interface. The commands are built on it. Nothing here imports torch until a model is fitted."""

import re
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcgl.checked import Checked, check_types
from dcgl.diagnostics import Log, Source
from dcgl.fit import DcglWarning, Fit, warn
from dcgl.model.build import build
from dcgl.model.files import read_source
from dcgl.model.typecheck import Checker, node_domains
from dcgl.report.answer import Answer, Answers

if TYPE_CHECKING:
    from dcgl.discovery.proposal import Proposal

__all__ = ["Checked", "DcglWarning", "Fit", "Model", "discover", "load", "parse"]


def load(path: str | PathLike[str], **options: Any) -> "Model":
    """The model in a .dcg file. Keywords, such as `seed=1`, replace its `set` statements."""
    return Model(read_source(Path(path)), options)


def parse(text: str, **options: Any) -> "Model":
    """The model in a text. Paths in it are relative to the working directory."""
    return Model(Source("<model>", re.sub(r"\r\n?", "\n", text).removeprefix("\ufeff")), options)


def discover(
    data: Any, knowledge: str | PathLike[str] | None = None, *, ignore: Collection[str] = (), **options: Any
) -> "Proposal":
    """A model for a table or its path. `knowledge` is a partial model, as text or as the path of a .dcg file.

    The keywords are the options of `dcgl discover`, such as `method="pc"` or `regime="target"`.
    """
    from dcgl.discovery.options import SearchOptions
    from dcgl.discovery.proposal import propose

    known: Source | None
    if isinstance(knowledge, str) and not knowledge.endswith(".dcg"):
        known = Source("<knowledge>", knowledge)
    else:
        known = None if knowledge is None else read_source(Path(knowledge))
    proposal = propose(data, known, [ignore] if isinstance(ignore, str) else ignore, SearchOptions(**options))
    warn(proposal.diagnostics)
    return proposal


class Model:
    """A model that has been read, and checked as far as it can be without its data."""

    def __init__(self, source: Source, options: dict[str, Any]) -> None:
        log = Log()
        self._program = build(source, log, [f"{name} = {value}" for name, value in options.items()])
        graph = self._program.graph
        check_types(self._program, Checker(graph, node_domains(graph, {}, log), log))
        log.stop_if_failed()
        warn(log)

    def check(self, data: Any = None) -> dict[str, Answer]:
        """Each query's verdict, with no fitting and no numbers."""
        return Answers.of(self._study(data).report().answers)

    def fit(self, data: Any = None, device: str = "cpu") -> "Fit":
        """Learn the model from a pandas, Polars or Arrow table or a path; by default, from the file that it names."""
        return Fit(self._study(data), device=device)

    def load_fit(self, path: str | PathLike[str], data: Any = None) -> "Fit":
        """A saved fit of this model. If no table is given, and none lies where the model says, it does without."""
        fit = Fit.restored(self._program, data, Path(path), Log())
        warn(fit.checked.warnings)
        return fit

    def _repr_html_(self) -> str:
        from dcgl.report.page import model_html

        return model_html(self._program)

    def _study(self, data: Any) -> "Checked":
        checked = Checked.of(self._program, data, None, Log())
        warn(checked.warnings)
        return checked
