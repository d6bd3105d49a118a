"""A column's cells as numbers, with any currency or percent sign."""

from dataclasses import replace
from decimal import Decimal

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.column_text import ANSWERS, TRUTH, Column, ColumnText
from dcgl.data.level_cells import check_few_levels, read_levels
from dcgl.data.notation import NEGATIVE, number, split_unit
from dcgl.data.table import GLANCE, MIN_ROWS
from dcgl.model.domains import BINARY, Domain
from dcgl.model.printer import show_level


def read_numbers_or_levels(column: ColumnText, expected: Domain, categorical: bool) -> Column:
    """Numbers if most cells are, and then all must be. Otherwise levels, if they are few enough to be names."""
    mark = column.sheet.decimal_mark(column.name)
    as_spelt = categorical or column.labelled  # the spelling of a code matters
    values = np.full(len(column.rows), np.nan) if as_spelt else column.stored.take(column.rows).numbers(mark)
    unread = np.flatnonzero(~np.isfinite(values))
    for value in (value for value in column.marks if not isinstance(value, str)):
        values[values == value] = np.nan
    rest = column if len(unread) == len(values) else replace(column, rows=column.rows[unread])
    named = as_spelt or bool(column.stored.order)
    split = (lambda text: (text, "")) if named or column.as_in_0_1 else split_unit
    amounts = {place: split(rest.texts[place]) for place in rest.present}
    numbers = {place: number(amount, mark or ".") for place, (amount, _) in amounts.items()}
    words = [place for place in rest.present if numbers[place] is None]
    truths = ANSWERS if expected == BINARY else TRUTH
    numbers |= {place: truths.get(rest.texts[place].casefold()) for place in words}
    if words and not ({*numbers.values()} <= {0, 1} and np.isin(values[np.isfinite(values)], (0, 1)).all()):
        cells = rest.count(rest.present) + np.isfinite(values).sum()
        if expected.kind != "unknown" or not (named or 2 * rest.count(words) > cells):
            odd = next((place for place in words if numbers[place] is None), words[0])
            raise rest.misfit(odd, "0 or 1" if expected == BINARY else "a number", expected.kind == "unknown")
        check_few_levels(column, named)
        return read_levels(column)
    unit = _unit(rest, amounts, numbers, values)
    _check_readings(rest, amounts, unit, categorical, values)
    if unit == "%":
        numbers = {place: float(Decimal(repr(value)) / 100) for place, value in numbers.items()}
    values[unread] = rest.per_row(numbers.values())
    return Column(values)


def _unit(
    column: ColumnText, amounts: dict[int, tuple[str, str]], numbers: dict[int, float | None], bulk: Floats
) -> str:
    """The column's currency or percent sign, if any. Percents allow no plain number but 0, here or in `bulk`."""
    places = {unit: place for place, (_, unit) in reversed(amounts.items()) if unit}
    if places.pop(NEGATIVE, None) is not None:
        column.warn("units", f"in {column.name}, an amount in brackets or with a minus after it is read as negative")
    if not places:
        return ""
    unit = min(places, key=places.__getitem__)
    bare = [numbers[place] for place, (_, sign) in amounts.items() if sign in ("", NEGATIVE)]
    if len(places) > 1 or (unit == "%" and (any(bare) or (abs(bulk) > 0).any())):
        place = max(places.values())
        message = f'{column.name} has "{column.texts[place]}", and other cells with another unit or none'
        raise column.fault("not-a-number", place, message, "use one unit throughout the column")
    reading = "percents are read as fractions: 40% is 0.4" if unit == "%" else f"amounts are read without {unit}"
    column.warn("units", f"in {column.name}, {reading}")
    return unit


def _check_readings(
    column: ColumnText, amounts: dict[int, tuple[str, str]], unit: str, categorical: bool, bulk: Floats
) -> None:
    """A number must have one reading, and a code that stands for a level should have one spelling."""
    mark = column.sheet.decimal_mark(column.name)
    # Beside these currencies a comma parts thousands, unless semicolons suggest pesos. Other money goes both ways.
    unsure = "" if unit in ("$", "£", "¥", "円", "元", "₹", "Rs", "Rs.") else "," if unit in ("", "%") else ",."
    # Nothing that writes decimals would drop the zeros of 990.000 and keep that of 1.250.
    texts = [] if mark else [text for text, _ in amounts.values()]
    is_padded = any("." in text and text.endswith("0") for text in texts)
    is_uneven = is_padded and ((bulk > 0).any() or any(text.lstrip("0").isdigit() for text in texts))
    unsure = "" if mark else ",." if column.sheet.delimiter == ";" or is_uneven else unsure
    first: dict[float, str] = {}
    for place, (text, _) in amounts.items() if unsure or categorical else ():
        value = number(text, mark or ".")
        if value is not None and any(sign in text for sign in unsure) and (other := number(text, ",")):
            low, high = map(show_level, sorted([value, other], key=abs))
            message = f'"{text}" could be {low} or {high}, and no other cell says which'
            hint = "save the table without separators between thousands, or with another number of decimals"
            raise column.fault("ambiguous-number", place, message, hint)
        if categorical and value is not None and (twin := first.setdefault(value, text)) != text:
            message = f'{column.name} has "{twin}" and "{text}", which are read as the same number'
            column.warn("similar-levels", message, "to keep them apart, list the levels in quotes")


def warn_of_total(column: ColumnText, values: Floats) -> None:
    """A last row of totals that has no label is known by its sum. A small count could match one by chance."""
    others = values[:-1]
    is_greatest = values[-1] > np.fmax.reduce(others[-GLANCE:], initial=20)
    if is_greatest and np.isclose(values[-1], np.nansum(others), rtol=1e-4) and (others > 0).sum() >= MIN_ROWS:
        message = f"in {column.name}, the last row is the sum of the others"
        cell = column.sheet.cell(int(column.rows[-1]), column.name)
        column.log.warn("total-row", column.span, message, "if it is a total, remove it", cell)
