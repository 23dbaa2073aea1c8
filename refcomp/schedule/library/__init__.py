"""What all back ends' default rules are written with. It uses only the public primitives, and so is not trusted.

`patterns`, `contractions` and `rows` recognise computations, `steps` and `skeleton` schedule them, and `rules` tries
a back end's rules in turn.
"""

from refcomp.schedule import Schedule
from refcomp.schedule.handles import Handle
from refcomp.schedule.library.contractions import COLUMN, ROW, TERM, Contraction, contraction
from refcomp.schedule.library.patterns import Stage, is_fixed, stage_named, stages
from refcomp.schedule.library.rules import Rule, RuleRunner, require
from refcomp.schedule.library.skeleton import Direct, Im2col
from refcomp.schedule.library.steps import Cursor
from refcomp.spec.backend import Options
from refcomp.spec.nests import most, volume

__all__ = ["Handle", "Options", "Rule", "RuleRunner", "Schedule", "require"]
__all__ += ["Stage", "is_fixed", "most", "stage_named", "stages", "volume"]
__all__ += ["COLUMN", "ROW", "TERM", "Contraction", "Cursor", "Direct", "Im2col", "contraction"]
