import hashlib
import shutil
from pathlib import Path
from urllib.error import HTTPError

import pytest
from readers import download, emnist, fgnet, smallnorb
from support import encode_norb_matrix, write_emnist, write_fgnet, write_smallnorb

import data


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    """Record the duration of each `time.sleep` call instead of sleeping."""
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    return delays


def serve_smallnorb(server, monkeypatch):
    monkeypatch.setattr(smallnorb, "URLS", [server.url])
    for part, files in write_smallnorb(server.directory).items():
        for kind, values in files.items():
            gzip_md5 = download.compute_checksum(
                server.directory / f"{smallnorb.STEMS[part]}-{kind}.mat.gz"
            )
            uncompressed_md5 = hashlib.md5(encode_norb_matrix(values)).hexdigest()
            monkeypatch.setitem(smallnorb.MD5, (part, kind), (gzip_md5, uncompressed_md5))


def serve_zip(server, monkeypatch, reader):
    path = Path(shutil.make_archive(server.directory / "archive", "zip", "archive_root"))
    monkeypatch.setattr(reader, "URL", server.url + path.name)
    monkeypatch.setattr(reader, "MD5", download.compute_checksum(path))


def serve_emnist(server, monkeypatch):
    write_emnist(Path("archive_root/gzip"), ".gz")
    serve_zip(server, monkeypatch, emnist)


def serve_fgnet(server, monkeypatch):
    write_fgnet(Path("archive_root/FGNET/images"))
    serve_zip(server, monkeypatch, fgnet)


DOWNLOAD_CASES = {  # the serving function, and the file and the directory that an error must name
    "smallnorb": (serve_smallnorb, "testing-{dat,cat,info}.mat", "smallnorb"),
    "emnist": (serve_emnist, "emnist-balanced-train-images-idx3-ubyte", "EMNIST/raw"),
    "fgnet": (serve_fgnet, "001A02.JPG", "FGNET/images"),
}


@pytest.mark.parametrize("dataset", DOWNLOAD_CASES)
def test_load_task_downloads_once_into_cache(server, monkeypatch, dataset):
    serve, _, directory = DOWNLOAD_CASES[dataset]
    serve(server, monkeypatch)
    task = data.load_task(data.DataConfig(dataset))
    assert len(server.requests) == len(list(server.directory.iterdir()))
    server.requests.clear()
    assert data.load_task(data.DataConfig(dataset)).fingerprint == task.fingerprint
    assert server.requests == []
    assert any(Path("cache/cda", directory).iterdir())
    assert not list(Path("cache").rglob(".partial*"))
    # Only smallNORB's content checksums are patched.
    assert (task.origin == "official") == (dataset == "smallnorb")


@pytest.mark.parametrize("fault", ["truncated", "wrong checksum", "not found"])
@pytest.mark.parametrize("dataset", DOWNLOAD_CASES)
def test_failed_download_leaves_no_files_and_gives_manual_hint(server, monkeypatch, dataset, fault):
    serve, name, directory = DOWNLOAD_CASES[dataset]
    serve(server, monkeypatch)
    for path in server.directory.iterdir():
        if fault == "truncated":
            server.byte_limit = 50
        elif fault == "wrong checksum":
            path.write_text("<html>This page has moved.</html>")
        else:
            path.unlink()
    with pytest.raises(OSError, match="could not download") as failure:
        data.load_task(data.DataConfig(dataset, data_dir="datasets"))
    assert name in str(failure.value) and str(Path("datasets", directory)) in str(failure.value)
    assert not [path for path in Path("datasets").rglob("*") if path.is_file()]


def test_download_preserves_existing_files(server, monkeypatch):
    serve_emnist(server, monkeypatch)
    existing_path = Path("datasets/EMNIST/raw/emnist-balanced-test-labels-idx1-ubyte.gz")
    existing_path.parent.mkdir(parents=True)
    existing_path.write_bytes(b"existing")
    assert len(emnist.read_part(Path("datasets"), "train").labels) == 240
    assert existing_path.read_bytes() == b"existing"


def test_smallnorb_download_falls_back_to_second_url(server, monkeypatch):
    serve_smallnorb(server, monkeypatch)
    monkeypatch.setattr(smallnorb, "URLS", [f"{server.url}moved/", server.url])
    assert data.load_task(data.DataConfig("smallnorb")).origin == "official"


@pytest.mark.parametrize(
    "failure",
    [TimeoutError(), ConnectionResetError(), HTTPError("", 503, "", {}, None)],
    ids=repr,
)
@pytest.mark.parametrize("dataset", DOWNLOAD_CASES)
def test_download_retries_transient_failures(server, monkeypatch, retry_delays, dataset, failure):
    serve, _, _ = DOWNLOAD_CASES[dataset]
    serve(server, monkeypatch)
    urlopen = download.urlopen
    failures = [failure, failure]

    def fail_twice(request, **options):
        if failures:
            raise failures.pop()
        return urlopen(request, **options)

    monkeypatch.setattr(download, "urlopen", fail_twice)
    assert data.load_task(data.DataConfig(dataset)).sources
    assert 0 < retry_delays[0] < retry_delays[1]


def test_download_retries_truncated_file_but_not_404(server, monkeypatch, retry_delays):
    serve_smallnorb(server, monkeypatch)
    server.byte_limit = 50
    with pytest.raises(OSError, match="put smallnorb-"):
        data.load_task(data.DataConfig("smallnorb"))
    assert len(server.requests) == 3
    retry_delays.clear()
    monkeypatch.setattr(smallnorb, "URLS", [f"{server.url}moved/"])
    with pytest.raises(OSError, match="404"):
        data.load_task(data.DataConfig("smallnorb"))
    assert retry_delays == []
