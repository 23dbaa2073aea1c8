"""What all back ends' default rules are written with. It uses only the public primitives, and so is not trusted.

`patterns`, `contractions` and `rows` recognise computations, `steps` and `skeleton` schedule them, and `rules` tries
a back end's rules in turn. The names that nearly every rule needs are gathered here.
"""

from refcomp.schedule import Schedule
from refcomp.schedule.handles import Handle
from refcomp.schedule.library.patterns import Stage, is_fixed, stages
from refcomp.schedule.library.rules import Rule, RuleRunner, require
from refcomp.schedule.library.skeleton import Direct, Im2col
from refcomp.schedule.library.steps import Cursor
from refcomp.spec.backend import Options
from refcomp.spec.nests import most, volume

__all__ = ["Cursor", "Direct", "Handle", "Im2col", "Options", "Rule", "RuleRunner", "Schedule", "Stage"]
__all__ += ["is_fixed", "most", "require", "stages", "volume"]
