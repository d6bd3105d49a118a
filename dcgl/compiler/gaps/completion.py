"""Fits the conditionals and draws the missing cells in turn (stochastic EM), and passes on what is left uncertain."""

from dataclasses import replace

import torch
from torch import Tensor

from dcgl.compiler.encoding import Encoding
from dcgl.compiler.gaps.conditional import RIDGE, STRAIGHT, Atom, Conditional, Sample
from dcgl.compiler.gaps.copies import Copies
from dcgl.compiler.gaps.laws import Law, Numbers, laws_for
from dcgl.compiler.gaps.ties import Ties
from dcgl.compiler.records import Records, generator
from dcgl.compiler.training import Progress
from dcgl.data.study import Study
from dcgl.model.options import Options

ROUNDS = 5
"""The rounds of drawing and fitting whose coefficients are averaged, and compared with those before."""
STAGES = (2, 1, 12)
"""At most how many times in each stage. Between stages the terms are chosen afresh."""
ROWS_PER_TERM = 10
FEW_TERMS = 12
"""An input with more predictors than this reads only those that it needs, as does a node with too few rows for all."""
CHOOSING_ROWS = 6000
MOST_LOST = 0.98
"""The greatest share of the information in any direction that counts as lost. Noise can put the estimate over 1."""


def completed(ties: Ties, study: Study, records: Records, options: Options, progress: Progress) -> Records:
    """The records without the gaps of `ties.filled`."""
    if not ties.filled:
        return records
    with torch.no_grad():
        return _Completion(ties, study, records, options).run(progress)


class _Completion:
    def __init__(self, ties: Ties, study: Study, records: Records, options: Options) -> None:
        self.ties, self.graph, self.records, self.options = ties, study.graph, records, options
        self.rng = generator(records.seed, "gaps")
        self.encodings = {
            name: Encoding.of(study.domains[name], records.values[name], records.weight, ranked=True)
            for name in set().union(*ties.predictors.values())
            if not records.values[name].isnan().all()
        }
        laws = {}
        for name in ties.predictors:
            values = records.values[name][records.showing([], [name])]
            laws[name] = self._likeliest(name, laws_for(self.graph.nodes[name], study.domains[name], values))
        self.copies = Copies(ties, records, laws, self.encodings, self.rng)
        self.fits: dict[str, Conditional] = {}

    def run(self, progress: Progress) -> Records:
        copies = self.copies
        self.fits = {name: self._first(name) for name in self.ties.predictors}
        copies.start(self.fits)
        for stage, most in enumerate(STAGES):
            progress("filling missing cells", stage / len(STAGES))
            if stage:
                self.fits = {
                    name: self._chosen(name, self._few(name, copies.sample(name).weight)) for name in self.fits
                }
            self._settle(most)
        excess = self._excess()
        values = {name: copies.values[name] for name in (*self.ties.filled, *self.ties.formulas)}
        return self.records.copied(copies.layout.source, copies.share, values, excess)

    def _atoms(self, name: str) -> list[Atom]:
        predictors = [each for each in self.ties.predictors[name] if each in self.encodings]
        own = [(each, column, STRAIGHT) for each in predictors for column in range(len(self.encodings[each].centre))]
        return own + [(f"{each} set", 0, STRAIGHT) for each in self.ties.beside[name]]

    def _likeliest(self, name: str, laws: list[Law]) -> Law:
        """A positive number is described by its logarithm if a line fits that better."""
        if len(laws) == 1:
            return laws[0]
        records, atoms = self.records, [atom for atom in self._atoms(name) if atom[0] in self.encodings]
        rows = records.showing([], [name])
        features = {each: self.encodings[each](records.values[each][rows]).nan_to_num() for each, _, _ in atoms}

        def height(law: Law) -> float:
            assert isinstance(law, Numbers)
            sample = Sample(features, law.state(records.values[name][rows], self.rng), records.weight[rows])
            smooth = sample.state.isfinite()
            stretch = torch.tensor(law.scale).log() + law.logged * (law.centre + law.scale * sample.state[smooth])
            fit = Conditional.linear(law, atoms[: len(sample.state) // ROWS_PER_TERM]).climbed(sample, 10)
            return fit.height(sample) - float(sample.weight[smooth] @ stretch)

        return max(laws, key=height)

    def _first(self, name: str) -> Conditional:
        """From the rows that show all that it reads, if there are enough."""
        copies = self.copies
        weight = copies.sample(name).weight * ~copies.missing[name]
        read = [copies.missing[each] for each in self.ties.predictors[name] if each in copies.missing]
        whole = weight * ~torch.stack([copies.missing[name], *read]).any(0)
        enough = whole.sum() >= min(ROWS_PER_TERM * (1 + len(self._atoms(name))), weight.sum() / 2)
        return self._chosen(name, self._few(name, whole if enough else weight), plain=True)

    def _few(self, name: str, weight: Tensor) -> Sample:
        """Copies enough to choose terms by. Those of one record stay together."""
        rows, source = (weight > 0).nonzero()[:, 0], self.copies.layout.source
        if len(rows) > CHOOSING_ROWS:
            kept = torch.rand(len(self.records), generator=self.rng) < CHOOSING_ROWS / len(rows)
            rows = rows[kept[source[rows]]]
        return replace(self.copies.sample(name, rows), weight=weight[rows])

    def _chosen(self, name: str, sample: Sample, plain: bool = False) -> Conditional:
        """`plain` leaves the spread and the shape alone, which rows that were kept by their outcome would distort."""
        law, atoms, node = self.copies.laws[name], self._atoms(name), self.graph.nodes[name]
        room = min(float(sample.weight.sum()) / ROWS_PER_TERM, FEW_TERMS if node.is_input else 100 * FEW_TERMS)
        fit = Conditional.linear(law, atoms if len(atoms) * law.main <= room else []).climbed(sample, 25)
        if self.options.updated(node.settings).conditioner == "linear" and not node.written:
            fit = fit.grown(sample, atoms, None, law.main)
        else:
            curved = {atom for atom in atoms if (each := self.encodings.get(atom[0])) and _is_curved(each)}
            fit = fit.grown(sample, atoms, curved, law.main)
            fit = fit if plain else fit.grown(sample, atoms, curved, law.sloped)
        return fit if plain else fit.mixed(sample)

    def _settle(self, most: int) -> None:
        """Until the coefficients move no more than the draws' own noise moves them."""
        copies, chains = self.copies, self.copies.layout.chains
        noise = float((copies.weight * copies.share / chains)[chains > 0].sum() / self.records.weight.sum()) / ROUNDS
        last = self.fits
        for _ in range(most):
            history = []
            for _ in range(ROUNDS):
                copies.sweep(self.fits)
                self.fits = {name: fit.climbed(copies.sample(name), 1) for name, fit in self.fits.items()}
                history.append(self.fits)
            drift, size, means = 0.0, 0, {}
            for name, fit in self.fits.items():
                means[name] = replace(
                    fit, coefficients=torch.stack([each[name].coefficients for each in history]).mean(0)
                )
                move = (means[name].coefficients - last[name].coefficients)[fit.free]
                drift, size = drift + float(move @ fit.information(copies.sample(name)) @ move), size + len(move)
            last = means
            if drift < 1e-3 + 3 * noise * (size + 4):
                break
        self.fits = last

    def _excess(self) -> Tensor:
        """Each replicate's weights, less 1. A replicate moves the coefficients, which moves the shares of the copies.

        The information is that of the complete data, less the variance of the score within each record (Louis, 1982).
        """
        copies, layout, records = self.copies, self.copies.layout, self.records
        unsure = ((layout.totals(torch.ones(len(layout.source))) > 1)[layout.source]).nonzero()[:, 0]
        # Chains are centred on their own mean, which hides a part of their spread.
        unbiased = torch.where(layout.chains > 0, layout.chains / (layout.chains - 1), 1)[unsure, None].float()
        pull, lost, sweeps = torch.zeros(()), torch.zeros(()), ROUNDS if layout.chains.any() else 1
        for _ in range(sweeps):
            copies.sweep(self.fits)
            parts = (fit.scores(copies.sample(name)) * copies.speaks[name][:, None] for name, fit in self.fits.items())
            scores = torch.cat([each.float() for each in parts], 1)
            means = layout.totals(copies.share.float()[:, None] * scores)
            apart = scores[unsure] - means[layout.source[unsure]]
            pull = pull + records.weight.float()[:, None] * means / sweeps
            lost = lost + apart.T @ ((copies.weight * copies.share).float()[unsure, None] * unbiased * apart) / sweeps
        complete = torch.block_diag(*(fit.information(copies.sample(name)) for name, fit in self.fits.items()))
        whiten = torch.linalg.cholesky(complete).inverse()
        shares, axes = torch.linalg.eigh(whiten @ lost.double() @ whiten.T)
        inverse = whiten.T @ (axes / (1 - shares.clamp(0, MOST_LOST))) @ axes.T @ whiten
        prior = RIDGE**0.5 * torch.randn(len(records.excess), len(inverse), generator=self.rng)
        moves = ((records.excess @ pull + prior).double() @ inverse).float()

        excess = records.excess[:, layout.source]
        excess[:, unsure] += moves @ (unbiased * apart).T
        # Where one chain stands for many rows, resampling those rows does not show how much it was luck.
        luck = (1 - layout.chains / records.count[layout.source]).clamp(min=0).sqrt().float() * (layout.chains > 0)
        if luck.any():
            noise = luck[:, None] * torch.randn(len(luck), len(excess), generator=self.rng)
            excess += (noise - layout.totals(copies.share.float()[:, None] * noise)[layout.source]).T
        return excess


def _is_curved(encoding: Encoding) -> bool:
    return not encoding.nominal and len(encoding.levels) != 2
