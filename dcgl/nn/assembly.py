"""From a family and its parameters to a unit. The parameters are written out, given by regressions, or raw.

A raw parameter is unconstrained, and 0 suits the data roughly: it is an offset from the frame, which is the data's own
location and scale. It may be in single precision; a unit's own parameters are in double.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, sqrt
from statistics import NormalDist

import torch
from torch import Tensor

from dcgl.families import FAMILIES
from dcgl.model.parts import within
from dcgl.nn.family import POINTS, UNBOUNDED, FamilySpec
from dcgl.units import BUILT_IN, UNITS, Moments, Ranked, Unit
from dcgl.units.base import Written
from dcgl.units.censored import Censored
from dcgl.units.coarsened import Coarsened, FixedPrecision, grid_weights
from dcgl.units.empirical import Empirical
from dcgl.units.fitted_mean import WithFittedMean
from dcgl.units.flow import Affine, Flow, Spline, Squash, Step
from dcgl.units.lognormal import LogNormal
from dcgl.units.mixture import Compound, Mixture
from dcgl.units.normal import Normal
from dcgl.units.rounded import Rounded
from dcgl.units.spiked import Spiked
from dcgl.units.tensors import device_of, device_within, limited
from dcgl.units.truncated import Truncated

DEFAULTS = {"bins": 8, "layers": 1, "latents": 1}
"""The sizes of a Flow and of a Compound, unless the model gives others."""
RAW_LIMIT = 7.0
"""How far the logarithm of a positive parameter can move from its frame."""
LOGIT_LIMIT = 25.0


def shapes_of(family: str, written: Written) -> list[str]:
    """The names of a simple family's raw parameters. With a free shape, a `stretch` sets the scale that suits it."""
    shapes = [name for name in UNITS[family].shapes if name not in written]
    stretched = UNITS[family].shapes and "scale" in FAMILIES[family].parameters and "scale" not in written
    return [*shapes, "stretch"] if stretched or (family == "Uniform" and len(written) < 2) else shapes


def simple_unit(
    spec: FamilySpec, written: Written, given: Mapping[str, Tensor], device: torch.device | None = None
) -> Unit:
    """The unit of a family that is learned through regressions, or is written out.

    `given` has what is learned: a `mean` or `centre`, a `spread`, and raw parameters under their names. Pass `device`
    if the family's settings may be all that it has.
    """
    device = device or device_of(given, written)
    written = _with_settings(spec, written, device)
    if spec.base == "Truncated":
        return _bounded(simple_unit(spec.parts[0], within(written, 1), given, device).ranked, written)
    if spec.base == "Mixture":
        parts = (
            simple_unit(part, within(written, place), {}, device).ranked for place, part in enumerate(spec.parts, 1)
        )
        return Mixture(written["weights"], tuple(parts))
    family, spread = UNITS[spec.base], given.get("spread")
    shapes = {name: low + start * _grown(given[name]) for name, (low, start) in family.shapes.items() if name in given}
    if spread is not None and "stretch" in given:
        spread = spread * _grown(given["stretch"])
    mean = given.get("centre", given.get("mean"))
    return family.assemble(mean if mean is None else own_mean(spec, mean), spread, {**written, **shapes})


def own_mean(spec: FamilySpec, mean: Tensor) -> Tensor:
    """A least-squares mean that the family borrows, confined to its support and shaped as its own would be."""
    if spec.mean_limits is None:
        return mean
    mean = mean.clamp(*spec.mean_limits)
    return torch.stack([1 - mean, mean], -1) if FAMILIES[spec.base].support == "probability" else mean


def with_mean(spec: FamilySpec, unit: Ranked, mean: Callable[[], Tensor]) -> WithFittedMean:
    """The unit with a mean that was fitted as a mean. If the family is `matched`, its values are moved to have it."""
    if spec.matched:
        return WithFittedMean.matched(unit, mean().clamp(*spec.limits), min(spec.limits, key=abs))
    return WithFittedMean(unit, lambda: mean().clamp(*spec.limits))


def wrapped(spec: FamilySpec, unit: Unit, spiking: Tensor | None, heaping: Tensor | None = None) -> Unit:
    """The unit as the data records it: rounded, heaped, censored and with its point mass, if the family says so.

    `spiking` is [..., 2], the chances off and on the point mass. `heaping` is [..., grids], as `grid_weights` reads it.
    """
    if spec.point_mass in spec.bounds:
        unit = _beside_point_mass(spec, unit.ranked)
    if not (grids := spec.grids):
        unit = unit if spec.least is None else Rounded(unit.ranked, spec.least)
        return _with_masses(spec, unit, spec.bounds, spiking)
    rounded = unit.ranked
    if not (unit.is_discrete and grids == (1.0,)):
        rounded = Coarsened(rounded, grids, None if heaping is None else grid_weights(grids, heaping))
    low = max(spec.bounds[0], -inf if spec.least is None else spec.least)
    high = min(spec.bounds[1], round(1 - grids[0], 12) if spec.base == "Beta" else inf)
    rounded = _with_masses(spec, rounded, (low, high), spiking).ranked
    if grids[0].is_integer():
        return rounded
    return FixedPrecision(_with_masses(spec, unit, spec.bounds, spiking).ranked, rounded)


def _beside_point_mass(spec: FamilySpec, unit: Ranked) -> Ranked:
    """The unit, truncated at the point mass that is one of the family's bounds."""
    point = torch.tensor(spec.point_mass, dtype=torch.float64, device=device_within(unit))
    ends = (point, None) if spec.point_mass == spec.bounds[0] else (None, point)
    return WithFittedMean(Truncated(unit, *ends), lambda: unit.mean)


def _with_masses(spec: FamilySpec, unit: Unit, bounds: tuple[float, float], spiking: Tensor | None) -> Unit:
    """The unit, censored at any bound but its point mass, and with that mass mixed in."""
    point_mass = spec.point_mass
    low, high = (
        end if end != point_mass or unit.is_discrete else far for end, far in zip(bounds, UNBOUNDED, strict=True)
    )
    if (low, high) != UNBOUNDED:
        unit = Censored(unit.ranked, low, high)
    if point_mass is None or spiking is None:
        return unit
    chance, rest = spiking[..., 1], unit.ranked
    if not (spec.grids and unit.is_discrete):
        return Spiked(point_mass, chance, rest)
    # The regression gave the point's whole mass, of which rounding supplies a part: a hurdle model.
    supplied = rest.loglk(chance.new_tensor(point_mass)).exp()
    spiked = Spiked(point_mass, ((chance - supplied) / (1 - supplied).clamp(min=1e-12)).clamp(0, 1), rest)
    return WithFittedMean(spiked, lambda: chance * point_mass + (1 - chance) * rest.mean)


@dataclass(frozen=True)
class Frame:
    """The location and scale that a flexible family has when its raw parameters are 0."""

    loc: Tensor
    scale: float
    warp: Spline | None = None
    """For a flow, the fixed spline that makes the standardised values marginally Normal."""


@dataclass
class Assembly:
    """Builds a flexible family from `raw`, [..., parameters], in order. With none, it lists their `starts`."""

    frame: Frame
    raw: Tensor | None = None
    order: float = 1.0
    """How a mixture's parts start: 1 side by side and rising, -1 falling, 0 one within another."""
    starts: list[float] = field(default_factory=list)

    def unit(self, spec: FamilySpec, written: Written, shift: float = 0.0, spread: float = 0.0) -> Ranked:
        """`shift` and `spread` are the starting values of the raw parameters of its mean and of its spread."""
        sizes = DEFAULTS | dict(spec.settings)
        written = _with_settings(spec, written, self.frame.loc.device)
        match spec.base:
            case "Truncated":
                return _bounded(self.unit(spec.parts[0], within(written, 1), shift, spread), written)
            case "Flow":
                return _bounded(self._flow(int(sizes["bins"]), int(sizes["layers"]), shift, spread), written)
            case "Compound":
                return self._compound(spec.parts[0], within(written, 1), int(sizes["latents"]))
            case "Mixture" if spec.points and not spec.body.has_mass and "weights" not in written:
                return self._spiked(spec, written, shift, spread)
            case "Mixture":
                return self._mixture(spec.parts, written, shift, spread)
        if spec.base in BUILT_IN:
            return self._simple(spec.base, written, shift, spread)
        starts = {name: {"loc": shift, "scale": spread}.get(name, 0.0) for name in FAMILIES[spec.base].numbers}
        learned = {name: self._number(spec.base, name, start) for name, start in starts.items() if name not in written}
        return UNITS[spec.base].assemble(None, None, {**written, **learned}).ranked

    def _take(self, starts: Sequence[float]) -> Tensor:
        first = len(self.starts)
        self.starts += starts
        return self.frame.loc.new_tensor(starts) if self.raw is None else self.raw[..., first : len(self.starts)]

    def _one(self, start: float = 0.0) -> Tensor:
        return self._take([start])[..., 0].double()

    def _spiked(self, spec: FamilySpec, written: Written, shift: float, spread: float) -> Ranked:
        """Points beside one density need no search for a quantile."""
        chances = [limited(self._one(-1.0), LOGIT_LIMIT).sigmoid() for _ in spec.points]
        unit = self.unit(spec.body, within(written, 1 + spec.parts.index(spec.body)), shift, spread)
        for point, chance in zip(spec.points, chances, strict=True):
            unit = Spiked(point, chance, unit)
        return unit

    def _mixture(self, parts: Sequence[FamilySpec], written: Written, shift: float, spread: float) -> Ranked:
        weights = written.get("weights")
        if weights is None:
            weights = torch.nn.functional.pad(self._take([0.0] * (len(parts) - 1)).double(), (1, 0)).softmax(-1)
        units, movable = [], [place for place, part in enumerate(parts, 1) if part.base != "Point"]
        for place, part in enumerate(parts, 1):
            side = NormalDist().inv_cdf((movable.index(place) + 0.5) / len(movable)) if place in movable else 0.0
            start = (shift + self.order * side, spread - 0.5) if self.order else (shift, spread + side)
            units.append(self.unit(part, within(written, place), *start))
        return Mixture(weights, tuple(units))

    def _compound(self, part: FamilySpec, written: Written, latents: int) -> Ranked:
        """Each of the family's parameters is a curve in each latent, and the parents set the curve."""
        one = Assembly(self.frame)
        one.unit(part, written, spread=-0.5)
        curves, size = _curves(latents, self.frame.loc.device), len(one.starts)
        slopes = [0.5 * (curve == 0 and number == 0) + 0.1 * (curve > 0) * (curve % size == number)
                  for curve in range(len(curves.T) - 1) for number in range(size)]  # fmt: skip
        numbers = self._take(one.starts + slopes).unflatten(-1, (-1, size))
        raw = (numbers.mT.contiguous().double() @ curves.T).mT
        frame = replace(self.frame, loc=self.frame.loc[..., None])
        family = Assembly(frame, raw).unit(part, {name: value[..., None] for name, value in written.items()})
        return Compound(curves[:, 0] / len(curves), family)

    def _flow(self, bins: int, layers: int, shift: float, spread: float) -> Ranked:
        """The parents can move and stretch the values both before and after the warp."""
        frame = self.frame
        steps: list[Step] = [Affine(frame.loc, frame.loc.new_tensor(frame.scale).log()), self._affine(shift, spread)]
        steps += [Squash(), *([frame.warp] if frame.warp else [])]
        for _ in range(layers):
            steps += [self._affine(0.0, 0.0), Spline.of(self._take([0.0] * (3 * bins - 1)))]
        return Flow(tuple(steps))

    def _affine(self, shift: float, spread: float) -> Affine:
        return Affine(self._one(shift), limited(self._one(spread), RAW_LIMIT))

    def _simple(self, name: str, written: Written, shift: float, spread: float) -> Ranked:
        """Its mean and spread move away from those that it would have with the frame's centre and scale."""
        family, given = UNITS[name], {}
        centre, step = self._inside(name)
        usual = family.mean_of(centre, {})
        if (here := family.mean_of(centre, written)) and (further := family.mean_of(centre + step, written)):
            given["mean"] = _moved(here, further.target, self._one(shift))
        if usual and family.spread_of(centre, usual.target, written):
            typical = family.spread_of(centre + step, usual.target, {})
            assert typical is not None
            power = 1 if "Laplace" in name or family.shapes else 2
            given["spread"] = typical.target * _grown(self._one(spread)) ** power
        given |= {shape: self._one() for shape in family.shapes if shape not in written}
        return simple_unit(FamilySpec(name), written, given).ranked

    def _inside(self, family: str) -> tuple[Tensor, Tensor]:
        """The frame's centre and scale, drawn inside the family's support."""
        loc, scale = self.frame.loc, self.frame.loc.new_tensor(self.frame.scale)
        if FAMILIES[family].support == "real":
            return loc, scale
        if FAMILIES[family].support in ("probability", "binary"):
            centre = loc.clamp(0.01, 0.99)
            return centre, scale.minimum(centre * (1 - centre))
        centre = loc.clamp(min=0.05 * self.frame.scale)
        return centre, scale.minimum(2 * centre)

    def _number(self, family: str, name: str, start: float) -> Tensor:
        """A parameter of a user's unit. One that is called `loc` or `scale` is in the data's own units."""
        raw, scale = self._one(start), self.frame.scale if name in ("loc", "scale") else 1.0
        match FAMILIES[family].parameters[name]:
            case "real":
                return scale * raw + (self.frame.loc if name == "loc" else 0)
            case "probability":
                return raw.sigmoid()
        return scale * raw.clamp(-30, 30).exp()


def shape_of(
    spec: FamilySpec, written: Written, given: Mapping[str, Tensor], raw: Tensor | None, frame: Frame | None = None
) -> Unit:
    """The unit before any rounding or spike. `given` has the regressions' means, and `raw` what else is learned."""
    if frame is not None:
        return Assembly(frame, raw).unit(spec, written)
    shapes = {} if raw is None else dict(zip(shapes_of(spec.base, written), raw.unbind(-1), strict=True))
    return simple_unit(spec, written, {**given, **shapes})


def starts_of(spec: FamilySpec, written: Written, order: float = 1.0, device: torch.device | None = None) -> Tensor:
    """The starting value of each of a flexible family's raw parameters."""
    loc = torch.tensor(0.5, dtype=torch.float64, device=device or device_of(written))
    assembly = Assembly(Frame(loc, 0.1), order=order)
    assembly.unit(spec, written)
    return loc.new_tensor(assembly.starts)


def _moved(here: Moments, further: Tensor, raw: Tensor) -> Tensor:
    """A mean, moved by about `raw` times the way to `further`, and kept in the range that its loss allows."""
    if here.loss == "squared":
        return here.target + raw * (further - here.target)
    if here.loss == "class":
        logit = here.target[..., 1].logit() + raw * (further - here.target)[..., 1] / here.target.prod(-1)
        return torch.stack([(-logit).sigmoid(), logit.sigmoid()], -1)
    return here.target * _grown(raw * (further / here.target).log())


def _curves(latents: int, device: torch.device) -> Tensor:
    """[points, curves]: a constant, and for each latent a line, a parabola and a step, at evenly spread values."""
    count = POINTS * min(latents, 2)
    ranks = torch.quasirandom.SobolEngine(latents).draw(count, dtype=torch.float64).to(device) + 0.5 / count
    # In the order of the first latent, a draw moves smoothly with its noise, which Sobol points reward.
    values = torch.special.ndtri(ranks[ranks[:, 0].argsort()])
    return torch.cat([torch.ones_like(values[:, :1]), values, (values**2 - 1) / sqrt(2), (4 * values).tanh()], 1)


def _with_settings(spec: FamilySpec, written: Written, device: torch.device) -> Written:
    settings = {name: torch.tensor(value, dtype=torch.float64, device=device) for name, value in spec.settings}
    return settings | dict(written)


def _bounded(unit: Ranked, written: Written) -> Ranked:
    return Truncated(unit, written.get("low"), written.get("high")) if written.keys() & {"low", "high"} else unit


def _grown(raw: Tensor) -> Tensor:
    """The exponential of a raw parameter, which is held within `RAW_LIMIT`."""
    return limited(raw.double(), RAW_LIMIT).exp_()


def frame_of(unit: Unit) -> tuple[Tensor, Tensor]:
    """The centre and the scale by which an Empirical unit standardises the residuals of its base."""
    assert isinstance(unit, Normal | LogNormal)
    return unit.mean, unit.scale * unit.mean if isinstance(unit, LogNormal) else unit.scale


def shaped(unit: Unit, knots: Tensor, heights: Tensor, mean: Tensor) -> Empirical:
    """The location and scale of `unit`, with the residual quantiles `heights` at the normal scores `knots`."""
    return Empirical(*frame_of(unit), knots, heights, mean)
