"""What the runtime raises."""


class BadFile(ValueError):
    """The file is damaged, malformed, newer than this runtime, or of another kind."""


class Refused(ValueError):
    """The program does not hold for this shape."""


class Declined(ValueError):
    """A kernel met values that it cannot serve, such as a NaN in int8."""
