"""`python -m refcomp` is the `refcomp` command."""

import sys

from refcomp.tools.cli import main

sys.exit(main())
