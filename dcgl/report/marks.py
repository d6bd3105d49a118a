"""Small pictures for the lines of a table on a page. They hold numbers alone, and stretch to their column."""

from collections.abc import Callable, Iterable, Sequence
from math import isfinite

from markupsafe import Markup

from dcgl.report.evidence import ArmSummary, Balance, EffectEstimate
from dcgl.report.evidence_tables import BALANCED


def histograms(arms: Sequence[ArmSummary]) -> list[Markup]:
    """Each arm's propensities, or nothing. Heights are square roots, so that the few rows which overlap can be seen."""
    pictures = []
    for shares in (arm.propensities.histogram for arm in arms if arm.propensities):
        width = 100 / len(shares)
        heights = [100 * (share / max(shares)) ** 0.5 for share in shares]
        bars = (
            f'<rect class="solid" stroke-width="0" x="{index * width:.1f}%" width="{0.85 * width:.1f}%" '
            f'y="{100 - height:.0f}%" height="{height:.0f}%"/>'
            for index, height in enumerate(heights)
        )
        pictures.append(_svg([*bars, '<line class="rule" x2="100%" y1="100%" y2="100%"/>']))
    return pictures


def differences(rows: Sequence[Balance]) -> list[Markup]:
    """A Love plot."""
    place = _scale([-BALANCED, BALANCED, *(gap for row in rows for gap in (row.before, row.after))])
    zone = (
        f'<rect class="zone" x="{place(-BALANCED)}%" width="{place(BALANCED) - place(-BALANCED):.1f}%" height="100%"/>'
    )
    return [
        _svg([zone, _rule(place(0)), _dot("hollow", place(row.before)), _dot("solid", place(row.after))])
        for row in rows
    ]


def intervals(estimates: Sequence[EffectEstimate], no_effect: float | None) -> list[Markup]:
    """A forest plot."""
    ends = [estimate.interval or (estimate.value, estimate.value) for estimate in estimates]
    references = [] if no_effect is None else [no_effect]
    place = _scale([*references, *(estimate.value for estimate in estimates), *(end for pair in ends for end in pair)])
    rules = [_rule(place(reference)) for reference in references]
    bars = [f'<line class="solid" x1="{place(low)}%" x2="{place(high)}%" y1="50%" y2="50%"/>' for low, high in ends]
    return [
        _svg([*rules, bar, _dot("solid", place(estimate.value))]) for estimate, bar in zip(estimates, bars, strict=True)
    ]


def _scale(values: Sequence[float]) -> Callable[[float], float]:
    """From a value to its place, in percent."""
    low = min(filter(isfinite, values))
    high = max(filter(isfinite, values))
    return lambda value: round(3 + 94 * (min(max(value, low), high) - low) / (high - low or 1), 1)


def _rule(place: float) -> str:
    return f'<line class="rule" x1="{place}%" x2="{place}%" y1="-20%" y2="120%"/>'


def _dot(style: str, place: float) -> str:
    return f'<circle class="{style}" cx="{place}%" cy="50%" r="3.5"/>'


def _svg(shapes: Iterable[str]) -> Markup:
    return Markup(f'<svg aria-hidden="true">{"".join(shapes)}</svg>')
