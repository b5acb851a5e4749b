"""A frozen backbone's features on disk. A cache failure costs time and never changes a result."""

import hashlib
import sqlite3
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

CHECKSUM_SIZE = 32  # bytes of SHA-256, before the features in each row
LOCK_TIMEOUT_SECONDS = 600


def add_checksum(key: str, features: bytes) -> bytes:
    return hashlib.sha256(key.encode() + features).digest() + features


class FeatureCache:
    """An SQLite file that maps an image's fingerprint to the bytes of its features."""

    def __init__(self, path: Path) -> None:
        self.path, self.has_warned = path, False

    def read_entries(self, keys: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the entries of `keys` that are present and match their checksums."""
        query = "SELECT CAST(row AS BLOB) FROM features WHERE image = ? AND row NOT NULL"
        for (key,), (row,) in self.execute_statement(query, [(key,) for key in keys]):
            if row == add_checksum(key, row[CHECKSUM_SIZE:]):
                yield key, row[CHECKSUM_SIZE:]

    def write_entries(self, entries: Mapping[str, bytes]) -> None:
        rows = [(key, add_checksum(key, features)) for key, features in entries.items()]
        self.execute_statement("REPLACE INTO features VALUES (?, ?)", rows)

    def execute_statement(self, statement: str, parameters: Sequence[Any]) -> list[Any]:
        """Return (parameters, row) pairs, or none if the file is damaged or inaccessible."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, LOCK_TIMEOUT_SECONDS)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS features (image TEXT PRIMARY KEY, row BLOB)"
                )
                return [
                    (values, row)
                    for values in parameters
                    for row in database.execute(statement, values)
                ]
        except (OSError, sqlite3.Error) as error:
            if not self.has_warned:
                hint = "delete it, or move the cache with XDG_CACHE_HOME"
                print(f"note: not caching in {self.path} ({error}); {hint}", file=sys.stderr)
            self.has_warned = True
            return []
