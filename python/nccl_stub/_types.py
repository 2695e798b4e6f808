"""Types for annotations. `import nccl_stub` leaves this out, since `typing` is slow to load."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypedDict

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Tensor(Protocol):
    """An array that speaks DLPack."""

    def __dlpack__(self) -> Any: ...


Array: TypeAlias = "Buffer | Tensor"
Op: TypeAlias = Literal["sum", "prod", "max", "min", "avg", "bit_and", "bit_or", "bit_xor"]


class Config(TypedDict, total=False):
    """How to join and run a communicator. What is absent or None comes from the environment or the defaults."""

    device: int | None
    backend: Literal["auto", "nccl", "cpu"] | None
    library: str | PathLike[str] | None
    transport: Literal["auto", "shm", "tcp"] | None
    order: Literal["fixed", "hosts"] | None
    timeout: float | None
    host_timeout: float | None
    token: str | None
    encrypt: bool | None
    pack: bool | None
    ports: tuple[int, int] | None
    advertise: str | None
    max_bytes: int | None
    min_survivors: int | None
    interrupt: Callable[[], bool] | None
