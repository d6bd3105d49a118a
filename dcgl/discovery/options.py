"""What a user may choose about a search. Nothing heavy is imported here, so that `--help` is quick."""

from dataclasses import dataclass

RESAMPLES = {
    "auto": 20, "pc": 10, "fci": 10, "ges": 10, "hill": 10, "boss": 10,
    "anm": 20, "lsnm": 20, "notears": 10, "grandag": 4, "dcdi": 4,
}  # fmt: skip
"""Each method, and how often it is repeated unless the user says."""
SCORES = ("bic", "bayes", "likelihood", "additive", "flexible", "heldout")
MAX_RESAMPLES = 1000
LEVEL = 0.01


@dataclass(frozen=True)
class SearchOptions:
    method: str = "auto"
    score: str | None = None
    alpha: float | None = None
    bootstrap: int | None = None
    max_parents: int | None = None
    imperfect: bool = False
    seed: int = 0
    regime: str | None = None
    weight: str | None = None
    sheet: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        faults = {
            f"the method must be one of {', '.join(RESAMPLES)}": self.method not in RESAMPLES,
            f"the score must be one of {', '.join(SCORES)}": self.score not in (None, *SCORES),
            "a score goes with the methods ges, hill and boss": self.score
            and self.method not in ("ges", "hill", "boss"),
            "alpha goes with the methods pc and fci": self.alpha is not None and self.method not in ("pc", "fci"),
            "alpha must be between 0 and 1": not 0 < self.level < 1,
            f"bootstrap must be from 0 to {MAX_RESAMPLES:,}": not 0 <= (self.bootstrap or 0) <= MAX_RESAMPLES,
            "the most parents must be at least 1": self.max_parents is not None and self.max_parents < 1,
            "the seed must be from 0 to 2^32": not 0 <= self.seed <= 2**32,
        }
        if fault := next((text for text, holds in faults.items() if holds), None):
            raise ValueError(fault)

    @property
    def clauses(self) -> dict[str, str]:
        """The clauses of the `data` statement that were given as options. They replace those of the knowledge file."""
        given = {"regime": self.regime, "weight": self.weight, "sheet": self.sheet, "encoding": self.encoding}
        return {name: value for name, value in given.items() if value}

    @property
    def level(self) -> float:
        return LEVEL if self.alpha is None else self.alpha

    @property
    def resamples(self) -> int:
        return RESAMPLES[self.method] if self.bootstrap is None else self.bootstrap
