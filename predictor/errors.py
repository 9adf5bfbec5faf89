"""The one family of exceptions that the library raises."""

from __future__ import annotations


class LathostError(Exception):
    """Base of every error here. The message names the cause and, below it, the next step."""


class ModelError(LathostError):
    """The model is damaged, of an unknown format, or has a cost that cannot be known before it runs."""

    def __init__(self, message: str, may_still_run: bool = False) -> None:
        super().__init__(message)
        self.may_still_run = may_still_run  # lathost cannot follow the model, which a runtime may well be able to


class PredictorFileError(LathostError):
    """The predictor file is missing, damaged or of a newer format."""


class NewerFormatError(PredictorFileError):
    """The file is whole, but only a later lathost can read it."""


class UnmeasuredError(LathostError):
    """The model uses operators or precisions that the predictor has not measured."""
