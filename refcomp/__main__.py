"""`python -m refcomp` is the `refcomp` command."""

import sys

from refcomp.cli import main

sys.exit(main())
