"""The `nccl-stub` command."""

import os
import signal
import sys

from . import _native


def main() -> int:
    """Runs the command as the native binary would, and returns its exit status."""
    # Python's own handler for Ctrl-C would not run before the command ends.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The search for NCCL reads this variable, and so sees what `import nccl_stub` would. `run` would pass it on to its
    # ranks.
    if sys.argv[1:2] != ["run"]:
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    return _native.main(["nccl-stub", *sys.argv[1:]], os.path.join(os.path.dirname(__file__), "lib"))


if __name__ == "__main__":
    sys.exit(main())
