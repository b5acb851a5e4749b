"""Two tabular drift benchmarks from the UCI repository, loaded in the same way as `--table`."""

import io
import re
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd

from cda_toolkit.dataset import Dataset
from cda_toolkit.table import convert_frame, reading

from . import data
from .bridge import convert_table
from .settings import Settings
from .task import Task

HOST = "https://archive.ics.uci.edu/"
FILES = {  # the URL path and the SHA-256 of each
    "gas.zip": (
        "static/public/224/gas+sensor+array+drift+dataset.zip",
        "91e8f466f202e7a093d657673ce47311c3e90416f7df3057966058961c351fe4",
    ),
    "covtype.data.gz": (
        "ml/machine-learning-databases/covtype/covtype.data.gz",
        "614360d0257557dd1792834a85a1cdebfadc3c4f30b011d56afee7ffb5b15771",
    ),
}
COVERTYPE_MD5 = "71df19898bd3e11db15ae0faf4159f2c"  # of the uncompressed contents
GASES = "ethanol", "ethylene", "ammonia", "acetaldehyde", "acetone", "toluene"


def load_gas(settings: Settings) -> Task | Dataset:
    """Load Vergara et al., 2012: 16 sensors of 8 features each, in ten batches over three years."""
    url_path, sha256 = FILES["gas.zip"]
    path = data.ensure_file(settings.data_directory, "drift/gas.zip", [HOST + url_path], sha256)
    is_official = data.compute_checksum(path.read_bytes(), "sha256") == sha256
    frames = {}
    with reading.wrap_errors(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if match := re.search(r"(?:^|/)batch(\d+)\.dat$", name):
                batch = int(match[1])
                # Each line is "class 1:value 2:value ...".
                rows = np.loadtxt(io.BytesIO(archive.read(name).replace(b":", b" ")))
                labels = np.take(GASES, rows[:, 0].astype(int) - 1)
                features = {f"s{index}": column for index, column in enumerate(rows.T[2::2])}
                frames[batch] = pd.DataFrame({"batch": batch, "gas": labels, **features})
        frame = pd.concat([frames[batch] for batch in sorted(frames)])
    dataset = convert_table(convert_frame(frame, str(path)), settings)
    return replace(dataset, origin=data.describe_origin(is_official))


def load_covertype(settings: Settings) -> Task | Dataset:
    """Load Blackard and Dean, 1998, with the split of Kumar et al., 2020.

    The rows of two classes are sorted by distance to water. The first 50,000 are labelled, the
    next 400,000 are probes and the rest are evaluated.
    """
    name = "covtype.data.gz"
    url_path, sha256 = FILES[name]
    path = data.ensure_file(settings.data_directory, f"drift/{name}", [HOST + url_path], sha256)
    with reading.wrap_errors(path):
        raw = data.read_file(path)
        names = [*(f"c{index}" for index in range(54)), "cover"]
        frame = pd.read_csv(io.BytesIO(raw), names=names, dtype=np.int16).query("cover <= 2")
    is_official = data.compute_checksum(raw) == COVERTYPE_MD5
    frame = frame.sample(frac=1, random_state=0).sort_values("c3", kind="stable")
    rank = np.arange(len(frame))
    cover = frame.cover.map({1: "spruce-fir", 2: "lodgepole pine"})
    frame = frame.assign(rank=rank, cover=cover.where((rank < 50_000) | (rank >= 450_000)))
    dataset = convert_table(convert_frame(frame, str(path)), settings)
    return replace(dataset, origin=data.describe_origin(is_official))


LOADERS = {"gas": load_gas, "covertype": load_covertype}
