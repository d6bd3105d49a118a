"""Student's t as a correction for few independent observations."""

from scipy.special import stdtrit

from dcgl.arrays import Floats

Z_95 = 1.96
"""How many standard errors a 95% interval spans on each side, with many observations."""
MAX_LEVERAGE = 0.75
"""Where leverage is capped in HC2's factor 1 / √(1 - leverage), so that it at most doubles a residual. A judgement."""


def t_widening(freedom: Floats | float, reference: float) -> Floats:
    """How much wider a 95% t interval is with these degrees of `freedom` than with the `reference` number of them."""
    return stdtrit(freedom, 0.975) / stdtrit(reference, 0.975)
