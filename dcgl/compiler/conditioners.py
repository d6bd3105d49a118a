"""Fits each regression with the conditioners that suit it, and chooses among them on held-out rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dcgl.compiler.encoding import Encoding, features
from dcgl.compiler.heads import Head
from dcgl.compiler.network import hidden, squash
from dcgl.compiler.records import Records
from dcgl.compiler.regression import Draft, Line, Regression, Task
from dcgl.compiler.tables import Cells
from dcgl.compiler.training import Lesson, Progress, Trained, train

EVIDENCE = {False: 0.25, True: 2.0}
"""By how many standard errors a richer conditioner must win, for a mean and for a spread. A mean that is too simple
biases every effect, while one that is too rich only widens the intervals."""
HIDDEN_RIDGE = 10.0
"""How many rows' worth of trust the last layer keeps in its trained weights, when it is fitted again on all rows."""
MIN_ROWS_FOR_NETWORK = 50


def regress(tasks: Sequence[Task], encodings: dict[str, Encoding], records: Records, progress: Progress) -> list[Draft]:
    """The best conditioner for each task. All their networks train together."""
    names = sorted({name for task in tasks for name in task.predictors})
    values, widths = [records.values[name] for name in names], [len(encodings[name].centre) for name in names]
    shared = features([encodings[name] for name in names], values, (len(records),)).nan_to_num()
    columns = dict(zip(names, torch.arange(shared.shape[1]).split(widths), strict=False))

    drafts, pupils = [], {}
    for index, task in enumerate(tasks):
        own = [
            encodings[name].straight if task.options.conditioner == "linear" else encodings[name]
            for name in task.predictors
        ]
        masks = (columns[name][: len(each.centre)] for name, each in zip(task.predictors, own, strict=True))
        fit = Regression(task, own, shared, torch.cat([torch.zeros(0, dtype=torch.long), *masks]), records)
        line, draft = _closed_form(fit)
        drafts.append(draft)
        if _wants_network(fit):
            pupils[index] = fit, line
    networks = train([_lesson(*pupil) for pupil in pupils.values()], shared, records, progress)
    for (index, (fit, line)), trained in zip(pupils.items(), networks, strict=True):
        network = _network(fit, line, trained)
        forced = fit.task.options.conditioner == "network" and not fit.task.is_spread
        drafts[index] = network if forced or _wins(fit, network, drafts[index], trained.luck) else drafts[index]
    return drafts


def _closed_form(fit: Regression) -> tuple[Line, Draft]:
    """The line that a network would start from, and the better of it and a table. A spread starts out constant."""
    conditioner, cells, line = fit.task.options.conditioner, Cells(fit), fit.line(len(fit.mask))
    if fit.task.is_spread and fit.encodings and not _wins(fit, line.draft, (constant := fit.line(0)).draft):
        line = constant
    if not cells.are_few or (conditioner not in ("auto", "table") and fit.encodings):
        return line, line.draft
    table = cells.draft(line)
    outright = not fit.task.is_spread and (conditioner == "table" or cells.are_filled)
    return line, table if outright or _wins(fit, table, line.draft) else line.draft


def _wants_network(fit: Regression) -> bool:
    automatic = not Cells(fit).are_filled and fit.rows >= MIN_ROWS_FOR_NETWORK
    return bool(fit.encodings) and {"network": True, "auto": automatic}.get(fit.task.options.conditioner, False)


def _wins(fit: Regression, rich: Draft, simple: Draft, luck: float = 0.0) -> bool:
    saved = fit.loss.deviance(simple.raw, fit.target) - fit.loss.deviance(rich.raw, fit.target) - luck
    return fit.records.gain(saved, fit.weight) > EVIDENCE[fit.task.is_spread]


def _lesson(fit: Regression, line: Line) -> Lesson:
    start, options = (line.by_fold @ fit.design(line.columns).T).mT, fit.task.options
    shape = options.width, options.depth
    return Lesson(fit.task.name, fit.mask, fit.target, fit.weight, start, fit.loss, *shape, options.seed)


def _network(fit: Regression, line: Line, trained: Trained) -> Draft:
    """Each fold's network. When it is finished, its last layer is fitted again on all the rows."""
    linear = fit.padded(line.by_fold) + torch.cat([trained.bias, trained.skip], 1).mT
    last, units = torch.cat([linear, trained.output.mT], 2), slice(linear.shape[2], None)

    def design(fold: int, rows: Tensor | slice) -> Tensor:
        plain = fit.design(len(fit.mask))[rows]
        return torch.cat(
            [plain, hidden([each[fold, None] for each in trained.layers], squash(plain[None, :, 1:]))[0]], 1
        )

    raw = torch.empty_like(fit.target)
    for fold in range(fit.folds):
        raw[fit.records.fold == fold] = design(fold, fit.records.fold == fold) @ last[fold].T

    def finish() -> Head:
        members = []
        for fold in range(fit.folds):
            problem = replace(fit.problem(design(fold, slice(None))), prior=last[fold])
            problem.ridge[units] = HIDDEN_RIDGE * (problem.design[:, units].var(0) + 1e-3)
            members.append(
                fit.with_replicates(problem, problem.solve(fit.weight[None], last[fold, None])[0], raw, fold)
            )
        return Head("network", fit.encodings, fit.confined(raw), torch.stack(members, 1).flatten(0, 1), trained.layers)

    return Draft("network", raw, fit.confined(raw), finish)
