"""Programs that were written for release 0.1.0 keep working."""

import sys

from support import COMMAND, ROOT, output_of


def test_the_python_program_still_works():
    program = ROOT / "tests" / "release_0_1" / "program.py"
    assert output_of([*COMMAND, "run", "-n", "3", "--", sys.executable, program]) == "ok\n"
