"""Length units, as file metadata spells them."""

_UM_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("um", "μm", "\\u00b5m", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
    **dict.fromkeys(("in", "inch", "inche"), 25_400.0),
}


def get_um_per_unit(unit: str) -> float | None:
    """Return the length of `unit` in µm, or None if it is not a length unit, such as `pixel`."""
    return _UM_PER_UNIT.get(unit.strip().casefold().removesuffix("s"))
