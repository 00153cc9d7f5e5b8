"""Why a call can fail although its program is sound."""


class Refused(ValueError):
    """The program does not hold for this shape."""


class Declined(ValueError):
    """A kernel met values that it cannot serve, such as a NaN in int8."""
