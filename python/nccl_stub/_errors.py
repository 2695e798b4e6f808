"""The package's exceptions."""


class Error(Exception):
    """A failure, with its `kind` and the `rank` at fault. It can be pickled."""

    __module__ = "nccl_stub"

    kind: str
    """One of invalid_argument, invalid_config, unavailable, timeout, aborted, rank_lost, rank_left, mismatch,
    limit_exceeded, protocol, system, nccl and cuda. Later versions may add more."""

    rank: int | None
    """The rank at fault, where there is one. Of two ranks that disagree, it is the higher."""

    def __init__(self, message: str, kind: str = "aborted", rank: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.rank = rank


class InvalidArgumentError(Error, ValueError):
    """An argument was refused before anything was sent. The communicator is still usable."""

    __module__ = "nccl_stub"

    def __init__(self, message: str, kind: str = "invalid_argument", rank: int | None = None) -> None:
        super().__init__(message, kind, rank)


def describe(error: BaseException) -> str:
    """An exception as the reason that peers are given for an abort."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")
