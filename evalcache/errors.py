"""Expected failures. Each message says what happened and how to mend it."""


class EvalcacheError(Exception):
    """Base of every error that evalcache raises on purpose."""


class EncodingError(EvalcacheError):
    """A value has no canonical encoding, so it can be neither keyed nor stored."""


class IdentityError(EvalcacheError):
    """The model could not be identified, so no stored response can be trusted for it."""


class StoreError(EvalcacheError):
    """The store cannot be used."""


class DuplicateSampleError(StoreError):
    """One write held the same key twice. Nothing was written."""


class AmbiguousEntryError(StoreError):
    """The store holds two different responses for one key."""


class ReplayMissError(EvalcacheError):
    """A replay asked for a response that the store does not hold."""


class RecheckError(EvalcacheError):
    """A model no longer gives the responses that are stored for it."""


class ResponseError(EvalcacheError):
    """A backend's reply cannot be matched to its requests. Nothing of it was stored."""


class CopiesError(ResponseError):
    """A model repeated its samples of a request, as it starts each call from one seed."""

    def __init__(self, message: str, request: bytes = b"") -> None:
        super().__init__(message)
        self.request = request


class AttachError(EvalcacheError):
    """evalcache could not take over a harness's cache."""


class NoOwnerError(EvalcacheError):
    """A process can neither reach the owner of its run, nor open the store by itself."""


class InputError(EvalcacheError):
    """A file of the user's cannot be read as what it should be."""
