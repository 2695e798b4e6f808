"""Keeps a journal on each rank's own disk too, for a job whose ranks may be unable to reach the driver."""

import contextlib
import pickle
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from .._communicator import Communicator
from .journal import Entry, Journal


class Spool:
    """One job's files. `find_folder` runs on a worker, and gives a folder that the engine removes in the end."""

    def __init__(self, find_folder: Callable[[], Path]) -> None:
        self.find_folder = find_folder
        self.prefix = f"nccl-stub-{uuid.uuid4().hex}"

    def furthest(self, comm: Communicator, drivers: Journal) -> Journal:
        """The longest among the driver's journal and those that earlier attempts left where the ranks now are."""
        journals = [drivers, *map(_read, self._files())]
        own = max(journals, key=lambda journal: journal.saved_rounds)
        saved = comm.all_gather_object(own.saved_rounds)
        if max(saved) == drivers.saved_rounds:
            return drivers
        furthest: Journal = comm.broadcast_object(own, saved.index(max(saved)))
        return furthest

    @contextlib.contextmanager
    def writing(self) -> Iterator[Callable[[Entry], None]]:
        """Gives the function that writes an entry. If the block succeeds, the job's files here are removed."""
        with open(self.find_folder() / f"{self.prefix}-{uuid.uuid4().hex}", "xb") as file:

            def write(entry: Entry) -> None:
                pickle.dump(entry, file)
                file.flush()

            yield write
        for path in self._files():
            path.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return list(self.find_folder().glob(f"{self.prefix}-*"))


def _read(path: Path) -> Journal:
    journal = Journal()
    # A rank that was killed may have left half an entry.
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), open(path, "rb") as file:
        while True:
            journal.add(pickle.load(file))
    return journal
