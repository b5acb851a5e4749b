"""The results file of `harness.table_suite` and `harness.label_suite`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..run import migrations, storage

FILE_NAME = "table-suite.jsonl"
PROTOCOLS = "backtest", "unseen", "labelled", "source"
BASELINES = "LightGBM", "logistic regression"
RECENCY_BASELINE = "LightGBM with recency weights"
LABEL_PROTOCOLS = "spread", "future"
WEIGHTED, RANDOM, SELECTED = LABEL_METHODS = "weighted LightGBM", "random", "selected"
RIDGE = "weighted ridge"
UNTUNED_TABLES = (  # of ours, these guided neither the stack nor the use of late labels
    *("ames_price_band", "hotel_cancellations", "insects_wingbeat"),
    *("outdoor", "ozone", "wifi_uji_library"),
    *("beijing_pm25", "gas_turbine_nox"),  # they have numeric labels, and guided no default
)

Record = dict[str, Any]
RecordKey = tuple[str, str, str, int, int]


def get_record_key(record: Record) -> RecordKey:
    return (
        record["table"],
        record["protocol"],
        record["method"],
        record["label_count"],
        record["seed"],
    )


def load_records(directories: Iterable[Path]) -> dict[RecordKey, Record]:
    paths = [path for directory in directories for path in directory.glob(FILE_NAME)]
    records = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    return {
        get_record_key(record): record for record in map(migrations.migrate_suite_record, records)
    }


def save_records(directory: Path, records: Mapping[RecordKey, Record]) -> None:
    lines = [json.dumps(records[key]) + "\n" for key in sorted(records)]
    storage.write_atomically(directory / FILE_NAME, "".join(lines).encode())
