"""`python -m tests.standin ARGUMENTS` is `python ARGUMENTS` on the stand-in."""

import os
import sys

from tests.standin import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
