"""What an answer over time shows beside its numbers: the curve of each strategy up to its time."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

from torch import Tensor

from dcgl.data.roles import panel_nodes
from dcgl.model import terms as t
from dcgl.model.printer import show, show_world
from dcgl.planner.designs.summary import Curve, DesignSummary, Fact, Picture
from dcgl.planner.designs.unrolling import Unrolled, time_of, timed_reads
from dcgl.planner.estimand import rewritten

# How much is shown, by judgement.
MAX_CURVES = 6
MAX_TIMES = 64
"""A longer curve shows its last so many periods."""


@dataclass(frozen=True)
class Curves:
    """The curves through some measures whose times are constants. A difference of two worlds has one for each."""

    asked: list[t.Measure]
    unrolled: Unrolled

    @cached_property
    def measures(self) -> list[t.Measure]:
        """Each curve's measure at each of its times."""
        return [self._at(curve, period) for curve in self._curves for period in self._periods]

    def summary(self, values: Tensor, errors: Tensor, units: int) -> DesignSummary:
        """`values` and their standard `errors` are those of `measures`."""
        timeline, graph = self.unrolled.timeline, self.unrolled.model.graph
        facts: dict[str, Fact] = {"units": units, "periods": len(timeline.times)}
        counts = {"censored": timeline.censored, "late_entries": timeline.late, "absent_rows": timeline.gaps}
        facts |= {name: count for name, count in counts.items() if count}
        if not self._curves:
            return DesignSummary("g-formula", facts)
        times = tuple(timeline.times[period] for period in self._periods)
        margins = errors * NormalDist().inv_cdf((1 + graph.options.level) / 2)
        series = []
        for curve, value, margin in zip(self._curves, values.split(len(times)), margins.split(len(times)), strict=True):
            lines = [value, value - margin, value + margin]
            lines = [line.clamp(0, 1) for line in lines] if self._is_risk(curve) else lines
            centre, low, high = (tuple(line.tolist()) for line in lines)
            series.append(Curve(_label(curve), times, centre, "line", low, high))
        first = self._curves[0]
        bodies = ", ".join(show(_untimed(arg.body if isinstance(arg, t.In) else arg)) for arg in first.args)
        assert graph.data and graph.data.time
        picture = Picture(graph.data.time.name, f"{first.kind}({bodies})", tuple(series), x_is_date=timeline.are_dates)
        return DesignSummary("g-formula", facts, pictures=(picture,))

    @cached_property
    def _periods(self) -> range:
        return range(max(self.unrolled.first, self.unrolled.last + 1 - MAX_TIMES), self.unrolled.last + 1)

    @cached_property
    def _curves(self) -> list[t.Measure]:
        """Each curve's measure at the last time. There are none unless all trace the same expression."""
        sides = [side for measure in self.asked for side in _sides(measure)]
        times = {time for side in sides for arg in side.args for _, time in timed_reads(arg)} - {None}
        is_curve = sides == self.asked and len(times) > 1  # the answer's own plot shows it
        if len(self._periods) < 2 or is_curve or not all(map(self._has_curve, sides)):
            return []
        curves = list(dict.fromkeys(self._at(side, self.unrolled.last) for side in sides))
        bodies = {tuple(arg.body if isinstance(arg, t.In) else arg for arg in curve.args) for curve in curves}
        return curves if len(curves) <= MAX_CURVES and len(bodies) == 1 else []

    def _has_curve(self, measure: t.Measure) -> bool:
        """Whether it is a mean at one time, which has a value at every other."""
        reads = [read for arg in measure.args for read in timed_reads(arg)]
        graph, constant = self.unrolled.model.graph, self.unrolled.timeline.constant
        is_plain = (
            not any(isinstance(node, t.Lag) for node, _ in reads) and len({time for _, time in reads} - {None}) == 1
        )
        is_baseline = all(node.name in constant for event in measure.evidence for node, _ in timed_reads(event))
        is_recorded = self.unrolled.timeline.unrecorded.keys().isdisjoint(node.name for node, _ in reads)
        is_defined = is_recorded and (not graph.events or self._is_risk(measure))
        return measure.kind in ("E", "P") and is_plain and is_baseline and is_defined and not panel_nodes(graph)

    def _is_risk(self, measure: t.Measure) -> bool:
        events = self.unrolled.model.graph.events
        return all(node.name in events for arg in measure.args for node, _ in timed_reads(arg))

    def _at(self, measure: t.Measure, period: int) -> t.Measure:
        time = t.Const(time_of(self.unrolled.timeline, period), span=measure.span)

        def moved(term: t.Term) -> t.Term | None:
            if isinstance(term, t.At):
                return replace(term, time=time)
            return term if isinstance(term, t.Assignment) else None

        return t.mapped(measure, lambda arg: rewritten(arg, moved), ("args",))


def _sides(measure: t.Measure) -> list[t.Measure]:
    match measure:
        case t.Measure("E", (t.Op("sub", sides),)):
            return [replace(measure, args=(side,)) for side in sides]
    return [measure]


def _untimed(term: t.Term) -> t.Term:
    return rewritten(term, lambda part: part.body if isinstance(part, t.At) else None)


def _label(measure: t.Measure) -> str:
    world = next((arg.world for arg in measure.args if isinstance(arg, t.In)), ())
    evidence = (show(event.body if isinstance(event, t.In) else event) for event in measure.evidence)
    return ", ".join([f"do({show_world(world)})" if world else "natural course", *evidence])
