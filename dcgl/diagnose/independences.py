"""Tests the conditional independences that a graph implies, and suggests arrows to account for any that fail."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations

from dcgl.data.study import Study
from dcgl.diagnose.findings import Independence, Suggestion
from dcgl.diagnostics import in_natural_order
from dcgl.identify.projection import Admg, admg_of
from dcgl.stats.conditional import Dependence, IndependenceTests
from dcgl.stats.multiplicity import holm

MAX_SUGGESTIONS = 8
TRIED_PAIRS, WATCHED_PAIRS = 4, 40
"""To save time, so many of the most dependent pairs are tried as a missing arrow, and so many are tested again."""

Pair = tuple[str, str]


@dataclass(frozen=True)
class Claim:
    """A conditional independence that the graph implies."""

    a: str
    b: str
    given: tuple[str, ...]
    natural: frozenset[str]
    """That a and b are independent given `given` holds in the rows in which no experiment sets these."""


def implied(admg: Admg, a: str, b: str) -> Claim | None:
    """The independence of two nodes under the ordered local Markov property (Richardson 2003), if there is one."""
    if b in admg.ancestors([a]):
        a, b = b, a
    district = admg.district([b], admg.ancestors([a, b]))
    blanket = district.union(*(admg.parents[name] for name in district)) - {b}
    return None if a in blanket else Claim(a, b, admg.ordered(blanket), district)


@dataclass
class Independences:
    """Tests the independences of one study, each at most once."""

    study: Study
    """Without its latents."""
    level: float
    progress: Callable[[str, float], None]
    _tests: dict[frozenset[str], IndependenceTests] = field(default_factory=dict)

    def run(self) -> tuple[list[Independence], list[Suggestion]]:
        """Tests once every pair that the graph can separate, with Holm's correction, and suggests changes."""
        graph = self.study.graph
        # A deterministic node stays, since its child depends on its parents through it alone.
        admg = Admg({name: frozenset(node.parents) for name, node in graph.nodes.items()}, admg_of(self.study).cliques)
        random = [name for name, node in graph.nodes.items() if not node.formula]
        claims = [claim for later, b in enumerate(random) for a in random[:later] if (claim := self._claim(admg, a, b))]
        results = []
        for done, claim in enumerate(claims):
            self.progress("testing independences", done / len(claims))
            results.append(self._test(claim))
        adjusted = holm([result.p_value for result in results])
        tests = [
            Independence(
                claim.a, claim.b, (*in_natural_order(claim.given),), result.p_value, p, p < self.level, result.strength
            )
            for claim, result, p in zip(claims, results, adjusted, strict=True)
        ]
        rejected = [test for test in tests if test.rejected]
        threshold = self.level / max(1, len(tests) - len(rejected) + 1)
        return tests, list(self._repairs(admg, [(test.a, test.b) for test in rejected], threshold))

    def _claim(self, admg: Admg, a: str, b: str) -> Claim | None:
        assert self.study.table is not None
        claim, graph = implied(admg, a, b), self.study.graph
        if claim and graph.is_dynamic and any(claim.b in group for group in self.study.graph.confounders):
            return None  # A hidden cause acts at all times, so no few lags separate the node from its past.
        return claim if claim and {a, b, *claim.given} <= self.study.table.values.keys() else None

    def _test(self, claim: Claim) -> Dependence:
        table = self.study.table
        assert table is not None
        natural = claim.natural.intersection(table.set_in)
        if natural not in self._tests:
            self._tests[natural] = IndependenceTests(table, self.study.domains, table.observational(natural))
        return self._tests[natural].dependence(claim.a, claim.b, claim.given)

    def _failures(self, admg: Admg, pairs: list[Pair], threshold: float) -> list[Pair]:
        """The pairs whose claim in this graph is rejected, the most strongly dependent first."""
        tested = {pair: self._test(claim) for pair in pairs if (claim := self._claim(admg, *pair))}
        failed = [pair for pair, result in tested.items() if result.p_value < threshold]
        return sorted(failed, key=lambda pair: -tested[pair].strength)

    def _repairs(self, admg: Admg, rejected: list[Pair], threshold: float) -> Iterator[Suggestion]:
        """A greedy local heuristic. One missing arrow breaks many claims, so each change made leaves the fewest."""
        graph = self.study.graph
        for done in range(MAX_SUGGESTIONS):
            self.progress("looking for missing arrows", done / MAX_SUGGESTIONS)
            if not (rejected := self._failures(admg, rejected, threshold)):
                return
            watched, trials = rejected[:WATCHED_PAIRS], []
            for pair in rejected[:TRIED_PAIRS]:
                # An arrow that points the wrong way claims new independences among the nodes around it.
                around = graph.sources([*pair, *admg.parents[pair[0]], *admg.parents[pair[1]]])
                pairs = list(dict.fromkeys([*watched, *combinations(graph.ordered(around), 2)]))
                before = len(self._failures(admg, pairs, threshold))
                for change, changed in self._changes(admg, *pair):
                    left = self._failures(changed, pairs, threshold)
                    trials.append((replace(change, explains=before - len(left)), changed))
            best, changed = max(trials, key=lambda trial: trial[0].explains)
            if best.explains <= 0:
                return
            tied = [change for change, _ in trials if change.explains == best.explains]
            equals = [change for change in tied if {change.a, change.b} == {best.a, best.b}]
            yield replace(best, alternatives=tuple(map(str, equals[1:])))
            admg = changed

    def _changes(self, admg: Admg, a: str, b: str) -> Iterator[tuple[Suggestion, Admg]]:
        """The ways to join two nodes. An arrow into an input comes last, since that would be an input no more."""
        nodes = self.study.graph.nodes
        arrows = [(cause, effect) for cause, effect in ((a, b), (b, a)) if effect not in admg.ancestors([cause])]
        arrows = [(cause, effect) for cause, effect in arrows if not nodes[effect].lag]
        for cause, effect in sorted(arrows, key=lambda arrow: nodes[arrow[1]].is_input):
            parents = admg.parents | {effect: admg.parents[effect] | {cause}}
            yield Suggestion("arrow", cause, effect, 0, ()), Admg(parents, admg.cliques)
        if not (nodes[a].lag or nodes[b].lag):
            yield Suggestion("confounder", a, b, 0, ()), Admg(admg.parents, (*admg.cliques, frozenset([a, b])))
