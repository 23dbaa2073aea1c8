"""Tuning records: a SQLite table that only grows, so that several tuners can share it and a kill loses no row."""

from __future__ import annotations

import hashlib
import json
import os
import sqlite3
import warnings
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

from refcomp.support.errors import Error

VERSION = 1
FILE = "records.sqlite"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY, version INTEGER, program TEXT, hardware TEXT, space TEXT, body TEXT, checksum TEXT);
CREATE INDEX IF NOT EXISTS by_space ON records (space);
"""
WINNERS = "winners"
"""In place of a space: the candidates that were confirmed. The latest of each program and hardware stands, if ok."""


@dataclass(frozen=True)
class Record:
    """One trial. `status` is ok, wrong, crashed, hung or failed. `cost` is in seconds, or instructions if emulated."""

    program: str
    hardware: str
    space: str
    status: str = "ok"
    cost: float = 0.0
    message: str = ""
    decisions: dict[str, str] = field(default_factory=dict)
    offered: dict[str, list[str]] = field(default_factory=dict, repr=False)
    trace: str = field(default="", repr=False)
    result: str = ""
    """The digest of the scheduled func. A trace that no longer leads there is stale."""


def digest(*parts: object) -> str:
    """A short name for values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


class Records:
    """The records in one folder."""

    def __init__(self, folder: object) -> None:
        if not isinstance(folder, str | os.PathLike) or "\0" in str(folder):
            raise Error(f"work_dir must be the path of a folder, not {folder!r:.60}")
        self.path = Path(folder, FILE).expanduser().absolute()

    def _connect(self, mode: str) -> closing[sqlite3.Connection]:
        connection = sqlite3.connect(f"{self.path.as_uri()}?mode={mode}", timeout=60, uri=True)
        connection.text_factory = lambda data: data.decode(errors="replace")
        return closing(connection)

    def add(self, *records: Record) -> None:
        """Make the folder and the table if need be. The records are on disk when this returns."""
        rows = [(x.program, x.hardware, x.space, json.dumps(asdict(x))) for x in records]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._connect("rwc") as database, database:
                database.executescript(_SCHEMA)
                for row in rows:
                    database.execute("INSERT INTO records VALUES (NULL,?,?,?,?,?,?)", (VERSION, *row, digest(*row)))
        except (OSError, sqlite3.Error) as error:
            raise Error(f"cannot write to {self.path}: {error}; move it away, or give another work_dir") from None

    def read(self, space: str) -> list[Record]:
        """The records of a space, oldest first. Whatever cannot be read is skipped with a warning."""
        query = "SELECT id, version, checksum, program, hardware, space, body FROM records WHERE space = ? ORDER BY id"
        found, skipped = [], []
        try:
            with self._connect("rw") as database:  # a reader may have to undo a killed writer's last transaction
                for number, version, checksum, *row in database.execute(query, (space,)):
                    if version == VERSION and checksum == digest(*row):
                        found.append(Record(**json.loads(row[-1])))
                    else:
                        skipped.append(f"{number} ({'damaged' if version == VERSION else f'version {version}'})")
        except (sqlite3.Error, ValueError, TypeError) as error:
            skipped.append(f"that cannot be read ({error})")
        if skipped:
            warnings.warn(f"{self.path}: skipped the records {', '.join(skipped[:8])}", stacklevel=2)
        return found
