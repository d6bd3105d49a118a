"""Whether the graph and the data's distribution determine a measure.

Without latents, the joint distribution of instances of different nodes is the product of those nodes' conditionals, all
of which the data shows. Two instances of one node share their noise, and no data shows how: that takes an assumption.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product

from dcgl.data.study import Study
from dcgl.diagnostics import listed
from dcgl.identify.adjustment import adjustment_set
from dcgl.identify.districts import Districts
from dcgl.identify.events import RowNodes, Unfolded, unfold
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.identify.worlds import Apply, Instance, Known, Worlds, connected
from dcgl.model import terms as t
from dcgl.model.graph import Node, closure
from dcgl.model.options import Options
from dcgl.model.printer import show, show_name

MAX_SUMMANDS = 256


@dataclass(frozen=True)
class Judge:
    study: Study
    districts: Districts
    options: Options

    def measure(self, measure: t.Measure, rows: RowNodes) -> Judgement:
        unfolded = unfold(measure, rows, self.study, jointly=True)
        worlds = unfolded.worlds
        assignments = worlds.assignments()
        if measure.kind == "E":
            parts = _summands(worlds, unfolded.targets[0])
        else:
            parts = [frozenset(unfolded.targets + unfolded.point.steps)]
        return weakest(self._part(unfolded, part, assignments, rows) for part in parts)

    def param(self, name: str) -> Judgement:
        users = [node for node in self._fitted_with(name) if not node.formula]
        if biased := [node.name for node in users if node.name in self.districts.confounded | self.districts.selected]:
            cause = "a latent" if biased[0] in self.districts.confounded else "`where`"
            return refusal(f"{name} is learned from {biased[0]}, and allowing for {cause} there is not supported yet")
        reason = f"{name} is the maximum-likelihood estimate from {listed(node.name for node in users)}"
        return weakest([Judgement("identified", (reason,)), *map(self._learned, users)])

    def _fitted_with(self, param: str) -> list[Node]:
        graph = self.study.graph
        direct = [name for name, node in graph.nodes.items() if param in node.params]
        names = closure(direct, lambda name: graph.children[name] if graph.nodes[name].formula else ())
        return [graph.nodes[name] for name in graph.ordered(names)]

    def _part(
        self,
        unfolded: Unfolded,
        roots: frozenset[int],
        assignments: list[tuple[t.Assignment, t.World, int]],
        rows: RowNodes,
    ) -> Judgement:
        """The verdict on one summand, from the steps that bear on it."""
        worlds, graph = unfolded.worlds, self.study.graph
        steps = self._bearing(unfolded, roots)
        instances = worlds.instances(steps)
        own = {number: instance for number, instance in instances.items() if instance.fresh is None}
        changed = {number: instance for number, instance in own.items() if number != worlds.unpinned(instance.node)}
        nodes = [graph.nodes[name] for name in graph.ordered(instance.node for instance in own.values())]
        refusals = (
            self._hidden(unfolded.measure, nodes, changed),
            self._selection(nodes, changed),
            self._ruled_out(worlds, changed, assignments),
        )
        if refused := next(filter(None, refusals), None):
            return refused

        judgements = [self._learned(node) for node in nodes if node.is_learned]
        known = [step.term for number in worlds.ancestors(steps) if isinstance(step := worlds.steps[number], Known)]
        params = [self.param(term.name) for term in known if isinstance(term, t.Param)]
        judgements += [
            each if each.verdict == "refused" else Judgement(each.verdict, (), each.assumptions) for each in params
        ]
        if judgements and changed:
            judgements.append(Judgement("identified", (self._reason(unfolded, instances, assignments, rows),)))
        repeated = [
            graph.nodes[name] for name, count in Counter(each.node for each in own.values()).items() if count > 1
        ]
        if repeated:
            reason = f"it reads {listed(node.name for node in repeated)} in more than one world"
            judgements.append(Judgement("assumed", (reason,), tuple(map(self._kept_noise, repeated))))
        return weakest(judgements)

    def _bearing(self, unfolded: Unfolded, roots: frozenset[int]) -> set[int]:
        """The roots' ancestors, and the evidence that is not independent of them."""
        worlds, districts = unfolded.worlds, self.districts
        values = unfolded.evidence.exact | unfolded.point.exact
        links: dict[int, list[Hashable]] = {}
        for number in worlds.ancestors([*roots, *unfolded.evidence.steps]) - worlds.fixed:
            step = worlds.steps[number]
            links[number] = [arg for arg in (*step.args, values.get(number, number)) if arg not in worlds.fixed]
            if isinstance(step, Instance):
                tie = districts.ties.get(step.node) if step.fresh is None else None
                links[number].append(("selection",) if tie and districts.selected else tie or step.noise)
        return connected(roots, links)  # type: ignore[arg-type]

    def _learned(self, node: Node) -> Judgement:
        """What the value rests on where it uses a learned node."""
        conditioner = self.options.updated(node.settings).conditioner
        fixed = []
        if node.distribution and (node.written or node.family not in ("Bernoulli", "Categorical", "Ordinal")):
            fixed.append(f"{node.name} ~ {show(node.distribution)}")
        if conditioner != "auto" and node.parents and not node.is_written:
            fixed.append(f"{node.name} has a {conditioner} conditioner")
        fixed = [] if node.is_input or node.latent else fixed
        if gaps := self.study.gaps.get(node.name):
            return Judgement("assumed", (), (*fixed, f"missing at random: {node.name} ({gaps:,} cells)"))
        return Judgement("identified", (), tuple(fixed))

    def _kept_noise(self, node: Node) -> str:
        kept = "Gumbel draws" if self.study.domains[node.name].nominal and node.family != "Ordinal" else "rank"
        return f"kept noise: {node.name} keeps its {kept} across worlds"

    def _hidden(self, measure: t.Measure, nodes: list[Node], changed: dict[int, Instance]) -> Judgement | None:
        confounded, unseen = self.districts.confounded, self.districts.unseen
        hint = "if the common cause is measured, declare it as a node and make it a parent"
        if asked := [name for name in t.names_in(measure, ()) if name in confounded and name in unseen]:
            return refusal(f"{asked[0]} is never observed, and fitting a latent is not supported yet")
        touched = [each.node for each in changed.values()]
        touched += [node.name for node in nodes if (node.is_written or node.params) and node.name not in unseen]
        if blamed := [name for name in touched if name in confounded]:
            others = self.study.graph.ordered(self.districts.ties[blamed[0]] - {blamed[0]})
            reason = f"{blamed[0]} shares a hidden cause with {listed(others)}"
            return refusal(f"{reason}, and causal queries across a latent are not supported yet", hint)
        return None

    def _selection(self, nodes: list[Node], changed: dict[int, Instance]) -> Judgement | None:
        touched = [each.node for each in changed.values()] + [node.name for node in nodes if node.written]
        if blamed := [name for name in touched if name in self.districts.selected]:
            read = listed(self.study.graph.ordered(self.study.selected))
            reason = f"`where` selects rows by {read}, so they do not show how {blamed[0]} responds to its parents"
            return refusal(reason, "keep all the rows, and give the condition as evidence after the | of the query")
        return None

    def _ruled_out(
        self, worlds: Worlds, changed: dict[int, Instance], assignments: list[tuple[t.Assignment, t.World, int]]
    ) -> Judgement | None:
        """Positivity fails where a conditioner reads both an assigned deterministic node and all that determines it."""
        graph = self.study.graph
        learners = {each.node for each in changed.values() if not graph.nodes[each.node].is_written}
        for assignment, world, value in assignments:
            name = assignment.node
            if not graph.nodes[name].formula:
                continue
            natural = worlds.natural(name, world)
            if worlds.pins.get(natural, natural) == value:
                continue
            for learner in graph.ordered(learners):
                if self._sees_through(learner, name):
                    sources = listed(graph.ordered(graph.sources([name]))) or "a constant"
                    reason = (
                        f"{name} is determined by {sources}, which {learner} also depends on, "
                        f"so no row can show {learner} under another value of {name} (positivity fails)"
                    )
                    return refusal(
                        reason, f"write out the mechanism of {learner}, or use data in which {name} varies freely"
                    )
        return None

    def _sees_through(self, learner: str, assigned: str) -> bool:
        graph = self.study.graph

        def through(name: str) -> tuple[str, ...]:
            return graph.nodes[name].parents if graph.nodes[name].formula and name != assigned else ()

        def revealed(name: str) -> tuple[str, ...]:
            return through(name) if len(graph.sources([name])) == 1 else ()

        parents = graph.nodes[learner].parents
        seen = closure(parents, revealed) - {assigned}
        basis = closure(graph.nodes[assigned].parents, lambda name: () if name in seen else through(name))
        return assigned in closure(parents, through) and all(
            name in seen or graph.nodes[name].formula for name in basis
        )

    def _reason(
        self,
        unfolded: Unfolded,
        instances: dict[int, Instance],
        assignments: list[tuple[t.Assignment, t.World, int]],
        rows: RowNodes,
    ) -> str:
        measure, graph = unfolded.measure, self.study.graph
        causes = {each.node for each, _, _ in assignments}
        if all(set(t.names_in(each.value)) <= {each.node} for each, _, _ in assignments):
            effects = {name for arg in measure.args for name in _read(arg)}
            given = {name for event in measure.evidence for name in _read(event)}
            given.update(
                *(rows[each.name] for each in t.walk(measure) if isinstance(each, t.Swept) and each.name in rows)
            )
            chosen = adjustment_set(graph, causes, effects - causes, given - causes)
            if chosen is not None:
                return f"adjust for {listed(map(show_name, chosen), 30)}" if chosen else "no adjustment needed"
        return f"g-formula over {' '.join(self._factors(instances))}"

    def _factors(self, instances: dict[int, Instance]) -> Iterator[str]:
        graph = self.study.graph
        names = graph.ordered(instance.node for instance in instances.values() if instance.fresh is None)
        if inputs := [name for name in names if graph.nodes[name].is_input]:
            yield f"P({listed(map(show_name, inputs), 6)})"
        for name in names:
            if name not in inputs and name not in self.districts.confounded & self.districts.unseen:
                parents = listed(map(show_name, self.districts.predictors.get(name, graph.nodes[name].parents)), 6)
                yield f"P({show_name(name)}{' | ' * bool(parents)}{parents})"


def _read(term: t.Term) -> tuple[str, ...]:
    return t.names_in(term, (t.Measure, t.Assignment))


def _summands(worlds: Worlds, root: int) -> list[frozenset[int]]:
    """An expression multiplied out into a sum: for each summand, the steps of which it is a product."""
    split: dict[int, list[frozenset[int]]] = {}
    for number in sorted(worlds.ancestors([root])):
        step = worlds.steps[number]
        parts = [frozenset([number])]
        match step:
            case Apply("add" | "sub" | "neg", args):
                parts = [part for arg in args for part in split[arg]]
            case Apply("mul", (left, right)) if len(split[left]) * len(split[right]) <= MAX_SUMMANDS:
                parts = [a | b for a, b in product(split[left], split[right])]
            case Apply("div", (top, bottom)):
                parts = [part | {bottom} for part in split[top]]
            case Apply("if", (condition, *branches)):
                parts = [part | {condition} for branch in branches for part in split[branch]]
        parts = list(dict.fromkeys(parts))
        split[number] = parts if len(parts) <= MAX_SUMMANDS else [frozenset([number])]
    return split[root]
