"""Proposes candidates: at random, or by evolution among the best so far, ranked by a learned model of their cost."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import product
from random import Random

import numpy as np

from refcomp.driver.records import Record

POOL = 512
"""How many candidates a proposal chooses among. A space with no more than this is listed whole."""
RANDOM_TRIALS = 8
"""Evolution starts once it has this many trials to breed from."""
PARENTS = 4
EXPLORE = 0.1
"""The share of proposals that stay random, as in an epsilon-greedy search."""
NUMBERS = 6
"""How many of the numbers in a choice's text the cost model reads."""
Wanted = dict[str, str]


@lru_cache(maxsize=1 << 14)
def _numbers(choice: str) -> list[float]:
    """The logarithms of the first numbers in a choice, and of their product."""
    logs = [math.log2(1 + int(digits)) for digits in re.findall(r"\d{1,18}", choice)][:NUMBERS]
    return [*logs, *[0.0] * (NUMBERS - len(logs)), sum(logs)]


class Search:
    """What is known of one task's space. A knob's choices may depend on others, so they are gathered as they appear."""

    def __init__(self, evolves: bool, learns: bool, seed: object) -> None:
        self.evolves, self.learns, self.random = evolves, learns, Random(str(seed))
        self.knobs: dict[str, dict[str, int]] = {}
        self.trials: list[Record] = []
        self._seen: list[tuple[Mapping[str, str], dict[str, dict[str, None]]]] = []
        self._asked: set[frozenset[tuple[str, str]]] = set()

    def offer(self, knobs: Mapping[str, Sequence[str]]) -> None:
        for name, choices in knobs.items():
            known = self.knobs.setdefault(name, {})
            for choice in choices:
                known.setdefault(choice, len(known))

    def observe(self, record: Record) -> None:
        """Learn a candidate's knobs, and never propose it again."""
        self.offer(record.offered)
        if record.offered:
            self._seen.append((record.decisions, {name: dict.fromkeys(x) for name, x in record.offered.items()}))
        else:
            self._asked.add(frozenset(record.decisions.items()))

    def _is_new(self, wanted: Wanted) -> bool:
        """Whether it differs from each earlier candidate in a knob that the earlier one was asked about.

        As in `Decisions.take`, a wanted choice that a knob does not offer stands for its first.
        """
        return frozenset(wanted.items()) not in self._asked and not any(
            all(taken[name] == (wanted[name] if wanted.get(name) in x else next(iter(x))) for name, x in knobs.items())
            for taken, knobs in self._seen
        )

    def ranked(self) -> list[Record]:
        """The trials that lie in this space, cheapest first. A template's space does not hold the default."""
        own = [trial for trial in self.trials if trial.decisions]
        return sorted(own, key=lambda trial: (trial.status != "ok", trial.cost))

    def propose(self, count: int) -> list[Wanted]:
        """Up to `count` candidates that are new. None are left when the space is used up."""
        choices, pick = {name: list(known) for name, known in self.knobs.items()}, self.random.choice
        if math.prod(map(len, choices.values())) <= POOL:
            pool = [dict(zip(choices, each, strict=True)) for each in product(*choices.values())]
            self.random.shuffle(pool)
        else:
            pool = [{name: pick(some) for name, some in choices.items()} for _ in range(POOL)]
        ranked = self.ranked()
        if self.evolves and choices and len(ranked) >= RANDOM_TRIALS and self.random.random() >= EXPLORE:
            pool = [self._child(ranked[:PARENTS], choices) for _ in range(POOL)] + pool
            pool = [pool[at] for at in np.argsort(self._predict(ranked, pool), kind="stable")] if self.learns else pool
        found: list[Wanted] = []
        for wanted in pool:
            if len(found) < count and self._is_new(wanted):
                self._asked.add(frozenset(wanted.items()))
                found.append(wanted)
        return found

    def _child(self, parents: Sequence[Record], choices: Mapping[str, list[str]]) -> Wanted:
        """A cross of two good candidates, with a knob or two drawn anew."""
        pick, pair = self.random.choice, self.random.choices(parents, k=2)
        child = {name: pick(pair).decisions.get(name, some[0]) for name, some in choices.items()}
        return child | {name: pick(choices[name]) for name in self.random.choices(list(choices), k=pick((1, 1, 2)))}

    def _features(self, candidates: Iterable[Mapping[str, str]]) -> np.ndarray:
        """For each knob, the place of its choice among those offered, and the numbers in it."""
        rows = [[(known, x.get(name, "")) for name, known in self.knobs.items()] for x in candidates]
        return np.array([[n for known, text in row for n in (known.get(text, 0), *_numbers(text))] for row in rows])

    def _predict(self, ranked: Sequence[Record], pool: Sequence[Wanted]) -> np.ndarray:
        """A lower confidence bound on each candidate's cost: a forest's mean, less half the deviation of its trees."""
        from sklearn.ensemble import ExtraTreesRegressor  # it is optional

        slowness = [1 - (ranked[0].cost / x.cost if x.status == "ok" and x.cost else 0) for x in ranked]
        forest = ExtraTreesRegressor(24, random_state=self.random.getrandbits(31))
        forest.fit(self._features(x.decisions for x in ranked), slowness)
        features = self._features(pool)
        votes = np.array([tree.predict(features) for tree in forest.estimators_])
        return votes.mean(0) - votes.std(0) / 2
