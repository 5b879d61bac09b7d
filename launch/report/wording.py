"""The formats of numbers, lists and settings that all reports share."""

from collections.abc import Collection, Iterable, Mapping


def format_number(value: float | str | None, suffix: str = "") -> str:
    """Format a number or a table's cell with thousands separators and at least three significant digits."""
    if value is None or value == "":
        return ""
    number = float(value)
    return f"{number:,.0f}{suffix}" if abs(number) >= 99.95 else f"{number:.3g}{suffix}"


def format_interval(low: float | str | None, high: float | str | None, suffix: str = "") -> str:
    """Format `low to high`, or nothing if there are no bounds."""
    return f"{format_number(low)} to {format_number(high, suffix)}" if format_number(low) else ""


def format_estimate(
    value: float | str | None, low: float | str | None, high: float | str | None, suffix: str = ""
) -> str:
    """Format a value, with its interval in brackets if it has one."""
    interval = format_interval(low, high)
    return format_number(value, suffix) + (f" ({interval})" if interval else "")


def format_range(values: Collection[float], suffix: str = "") -> str:
    """Format the minimum and the maximum, or one number if they print alike."""
    return " to ".join(dict.fromkeys(map(format_number, (min(values), max(values))))) + suffix


def join_words(words: Iterable[str]) -> str:
    """Join as in `a, b and c`."""
    *first_words, last_word = words
    return f"{', '.join(first_words)} and {last_word}" if first_words else last_word


def format_sentence(clause: str) -> str:
    """Give a clause a capital and a full stop."""
    return f"{clause[:1].upper()}{clause[1:].removesuffix('.')}." if clause else ""


def format_settings(heading: str, settings: Mapping[str, object]) -> str:
    """Format the settings that have a value as one sentence of a methods paragraph. True is a bare option."""
    texts = [
        name if value is True else f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in settings.items()
        if value is not None
    ]
    return f"{heading}: {'; '.join(texts) or 'the defaults'}."
