"""Whether the graph and the data's distribution determine a measure, and from which factors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from dcgl.data.study import Study
from dcgl.diagnostics import listed
from dcgl.families import FINITE_FAMILIES
from dcgl.identify.events import RowNodes, Unfolded, unfold
from dcgl.identify.factorisation import Factorisation, factorise
from dcgl.identify.positivity import ruled_out, untried
from dcgl.identify.projection import Nodes
from dcgl.identify.reasons import across_worlds, why_identified, why_not, why_not_coupled
from dcgl.identify.summands import summands
from dcgl.identify.tian import Identifier
from dcgl.identify.verdict import MODEL_HINT, REJECTION_LEVEL, STRONGEST_FIRST, Judgement, refusal, weakest
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.model.censoring import censored_above
from dcgl.model.graph import Node, closure
from dcgl.model.options import Options
from dcgl.model.printer import show


@dataclass(frozen=True)
class Derivation:
    """A measure's verdict, with the factorisations that its plans are built from."""

    judgement: Judgement
    parts: tuple[Factorisation, ...] = ()
    """One for each summand of an expectation, and otherwise one."""
    divisor: Factorisation | None = None
    """For a probability that is identified only as P(events, evidence) / P(evidence): the evidence alone."""


@dataclass(frozen=True)
class Judge:
    """Gives the verdict on a measure or a `param`, with the assumptions that its value rests on."""

    study: Study
    observed: Study
    """The study's latent projection."""
    options: Options
    trusting: bool = False
    """Whether the fitted mechanisms are taken as true, even for parents that no row can have."""
    identifiers: dict[tuple[Study, Nodes], Identifier] = field(default_factory=dict)
    """Those made so far. The judges of one planner share them."""

    def measure(self, measure: t.Measure, rows: RowNodes) -> Derivation:
        """Identifies the measure in the latent projection, unless all that it reads is written out."""
        if self.observed is not self.study:
            parts = self._parts(unfold(measure, rows, self.study), self.study)
            if all(self.study.graph.learned.isdisjoint(part.nodes) for part in parts):
                return Derivation(weakest(self._part(part, rows) for part in parts), parts)
            named = [*t.names_in(measure, ()), *(assignment.node for assignment in t.assignments_in(measure))]
            if hidden := [name for name in named if name not in self.observed.graph.nodes]:
                reason = f"{hidden[0]} is never observed, so the data does not determine it"
                return Derivation(refusal(reason, MODEL_HINT, gap="latent", culprit=hidden))

        parts = self._parts(unfold(measure, rows, self.observed), self.observed)
        plain = Derivation(weakest(self._part(part, rows) for part in parts), parts)
        if not plain.judgement.gap or measure.kind not in ("P", "density", "logdensity"):
            return plain
        joint = self._jointly(measure, rows)
        if joint.judgement.gap or STRONGEST_FIRST.index(joint.judgement.verdict) > STRONGEST_FIRST.index(
            plain.judgement.verdict
        ):
            return plain
        # Where kept noise gives a number, it is the same number, and its plan is simpler.
        return joint if plain.judgement.verdict == "refused" else replace(plain, judgement=joint.judgement)

    def param(self, name: str) -> Judgement:
        """A `param` is identified unless a node whose mechanism reads it has a hidden cause, or is selected on."""
        graph = self.study.graph
        direct = [user for user, node in graph.nodes.items() if name in node.params]
        reached = closure(direct, lambda user: graph.children[user] if graph.nodes[user].formula else ())
        users = [graph.nodes[user] for user in graph.ordered(reached) if not graph.nodes[user].formula]
        if confounded := [node.name for node in users if self.observed.graph.nodes.get(node.name) != node]:
            return refusal(
                f"{name} is part of the mechanism of {confounded[0]}, which has a hidden cause",
                MODEL_HINT,
                gap="latent",
                culprit=confounded,
            )
        reason = f"{name} is the maximum-likelihood estimate from {listed(node.name for node in users)}"
        return self._selected(users) or weakest([Judgement("identified", (reason,)), self.learned(users)])

    def learned(self, nodes: Sequence[Node]) -> Judgement:
        """The assumptions of a value that uses these learned nodes: their declared forms, censoring and missingness."""
        fixed = []
        for node in nodes:
            if node.distribution and not node.is_input and (node.written or node.family not in FINITE_FAMILIES):
                fixed.append(f"{node.name} ~ {show(node.distribution)}")
            options = self.options.updated(node.settings)
            if not options.is_automatic and node.parents and not node.is_written:
                article = "an" if options.conditioner[0] in "aeiou" else "a"
                fixed.append(f"{node.name} has {article} {options.conditioner} conditioner")
        read = (name for node in nodes for name in (node.name, *node.parents))
        censoring = tuple(
            f"independent censoring: given its parents, when {name} is censored is independent of its true value"
            for name in censored_above(self.study.graph, (node.name for node in nodes))
        )
        judgement = Judgement("assumed" if censoring else "identified", (), (*fixed, *censoring))
        return weakest([judgement, self.at_random(read)])

    def at_random(self, names: Iterable[str]) -> Judgement:
        """The assumption that these nodes' missing cells, if they have any, are missing at random."""
        graph, missing = self.observed.graph, self.observed.missing_cells
        incomplete = graph.ordered(graph.sources(graph.nodes.keys() & names) & missing.keys()) if missing else ()
        claims = tuple(
            f"missing at random: {name} ({missing[name]:,} {'cells' if missing[name] > 1 else 'cell'})"
            for name in incomplete
        )
        return Judgement("assumed" if claims else "identified", (), claims)

    def _parts(self, unfolded: Unfolded, study: Study) -> tuple[Factorisation, ...]:
        if unfolded.measure.kind != "E":
            return (self._factorised(unfolded, study, unfolded.targets + unfolded.point.steps),)
        roots = summands(unfolded.worlds, unfolded.targets[0])
        return tuple(self._factorised(unfolded, study, [root]) for root in roots)

    def _factorised(self, unfolded: Unfolded, study: Study, roots: list[int]) -> Factorisation:
        key = study, frozenset(name for name in unfolded.assigned if study.graph.nodes[name].formula)
        return factorise(unfolded, roots, self.identifiers.setdefault(key, Identifier(*key)))

    def _jointly(self, measure: t.Measure, rows: RowNodes) -> Derivation:
        """The events that are asked about can merge worlds, as evidence does: given t = 1, y[t = 1] is y."""
        parts = []
        for events in (measure.evidence + measure.args, measure.evidence):
            unfolded = unfold(replace(measure, kind="P", args=events, evidence=()), rows, self.observed, jointly=True)
            parts.append(self._factorised(unfolded, self.observed, unfolded.point.steps))
        return Derivation(weakest(self._part(part, rows) for part in parts), (parts[0],), parts[1])

    def _part(self, part: Factorisation, rows: RowNodes) -> Judgement:
        """The verdict on one summand. If it reads a node in several worlds, it assumes that their noise is the same."""
        graph, worlds = part.study.graph, part.unfolded.worlds
        tally = Counter(part.nodes)
        repeated = [name for name in graph.ordered(tally) if tally[name] > 1]
        if repeated:
            hidden = {name for names in graph.confounders if names not in graph.joints for name in names}
            if confounded := graph.ordered(hidden.intersection(instance.node for instance in part.changed.values())):
                return why_not_coupled(part, repeated, confounded[0])
        c_factors = part.c_factors
        if not isinstance(c_factors, list):
            return why_not(part, c_factors)
        used = set(tally).union(*(factor.identified.reduction.kernel for factor in c_factors))
        nodes = [graph.nodes[name] for name in graph.ordered(used)]
        if refused := self._selected(nodes) or untried(part, c_factors) or (None if self.trusting else ruled_out(part)):
            return refused

        learned = [node for node in nodes if node.is_learned]
        judgements = [self.learned(learned)] if learned else []
        for step in (worlds.steps[number] for number in (worlds.ancestors(part.relevant) if graph.params else ())):
            if isinstance(step, Known) and isinstance(step.term, t.Param):
                param = self.param(step.term.name)
                judgements.append(param if param.verdict == "refused" else replace(param, reasons=()))
        if judgements and part.changed and not repeated:
            judgements.append(Judgement("identified", (why_identified(part, c_factors, rows),)))
        if not judgements and any(graph.nodes[name].is_learned for name in t.names_in(part.unfolded.measure, ())):
            judgements.append(Judgement("identified"))
        if repeated:
            kept = tuple(self._kept_noise(graph.nodes[name]) for name in repeated)
            judgements.append(Judgement("assumed", (across_worlds(part, repeated),), kept, gap="coupling"))
        return weakest([*judgements, *self._independences(part)])

    def _kept_noise(self, node: Node) -> str:
        kept = "Gumbel draws" if self.study.domains[node.name].nominal and node.family != "Ordinal" else "rank"
        return f"kept noise: {node.name} keeps its {kept} across worlds"

    def _selected(self, nodes: list[Node]) -> Judgement | None:
        """What is written of a node holds in the whole population, and not in rows that were selected by it."""
        upstream = self.study.graph.ancestors(self.study.selected)
        for node in nodes:
            if node.written and node.name in upstream:
                read = listed(sorted(self.study.selected))
                reason = f"`where` selects rows by {read}, so they do not follow the mechanism written for {node.name}"
                hint = "keep all the rows, and give the condition as evidence after the | of the query"
                return refusal(reason, hint, culprit={node.name, *self.study.selected})
        return None

    def _independences(self, part: Factorisation) -> list[Judgement]:
        """That some inputs are independent, as drawn; or a refusal, if the data says otherwise."""
        sets = [sorted(group) for group in part.identifier.input_sets or ()]
        pairs = [(a, b) for first, second in combinations(sets, 2) for a in first for b in second]
        if pairs and self.study.table is not None:
            from dcgl.stats.conditional import IndependenceTests

            tests = IndependenceTests(self.study.table, self.study.domains)
            for a, b in pairs:
                if (p := tests.p_value(a, b) * len(pairs)) < REJECTION_LEVEL:
                    reason = (
                        f"it needs the inputs {a} and {b} to be independent, and the data rejects that (p = {p:.1g})"
                    )
                    hint = "draw the arrow or the confounder that joins them"
                    return [refusal(reason, hint, gap="identity", culprit=[a, b])]
        claims = [
            f"independent inputs: {listed(first)} and {listed(second)}" for first, second in combinations(sets, 2)
        ]
        return [Judgement("identified", (), tuple(claims))] if claims else []
