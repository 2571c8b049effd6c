"""The colours that plots and pages share. Pages use them without importing `keras_sed.viz`."""

from collections.abc import Iterable

from keras_sed.labels.names import normalize_name

PALETTE = (
    # Okabe and Ito's palette, without its yellow and black.
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    # From Paul Tol's muted palette.
    *("#332288", "#999933", "#882255"),
)
COLOUR_MAP = "magma"

_assigned_colours: dict[str, str] = {}


def colours(classes: Iterable[str]) -> dict[str, str]:
    """Return each class's colour, which is the same in every plot and page of this process.

    Args:
        classes: Class names. Case is ignored.

    Returns:
        A hexadecimal colour for each name, in sorted order. Colours repeat after nine classes.

    Example:
        >>> colours(["dog"])["dog"] == colours(["cat", "Dog"])["Dog"]
        True
    """
    colour_by_class = {}
    for name in sorted(set(classes)):
        next_colour = PALETTE[len(_assigned_colours) % len(PALETTE)]
        colour_by_class[name] = _assigned_colours.setdefault(normalize_name(name), next_colour)
    return colour_by_class
