"""The errors that remarg raises."""


class RemargError(Exception):
    """Base of every error that remarg raises about a model, its data or a fit."""


class StructureError(RemargError, ValueError):
    """The model or the data do not have the form claimed."""


class AccuracyError(RemargError):
    """An integral did not reach its tolerance."""


class FitError(RemargError):
    """There is no estimate to report."""
