"""The results file of `harness.table_suite`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..run import migrations, storage

FILE_NAME = "table-suite.jsonl"
PROTOCOLS = "backtest", "unseen", "labelled", "source"
BASELINES = "LightGBM", "logistic regression"

Record = dict[str, Any]
RecordKey = tuple[str, str, str, int]


def get_record_key(record: Record) -> RecordKey:
    return record["table"], record["protocol"], record["method"], record["seed"]


def load_records(directories: Iterable[Path]) -> dict[RecordKey, Record]:
    paths = [path for directory in directories for path in directory.glob(FILE_NAME)]
    records = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    return {
        get_record_key(record): record for record in map(migrations.migrate_suite_record, records)
    }


def save_records(directory: Path, records: Mapping[RecordKey, Record]) -> None:
    lines = [json.dumps(records[key]) + "\n" for key in sorted(records)]
    storage.write_atomically(directory / FILE_NAME, "".join(lines).encode())
