import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from support import make_sensor_rows, write_domains

import data
from harness import cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("optional"):
        if not find_spec(mark.args[0]):
            pytest.skip(f"needs {mark.args[0]}")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Give each test its own working directory and cache, and allow only loopback downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    urlopen = data.urlopen

    def loopback_only(request, **options):
        assert request.host.startswith("127.0.0.1:"), f"a test tried to reach {request.host}"
        return urlopen(request, **options)

    monkeypatch.setattr(data, "urlopen", loopback_only)


@pytest.fixture
def run_command(capsys):
    """Return a function that runs the command line in this process, on the CPU.

    It splits `flags` at spaces, passes each of `arguments` whole, and returns the exit `status`,
    stdout as `out` and stderr as `err`.
    """

    def run(flags, *arguments):
        status = 0
        try:
            cli.main(["--device", "cpu", *flags.split(), *map(str, arguments)])
        except SystemExit as system_exit:
            status = system_exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def run_failing_command(run_command):
    """Like `run_command`, but the function asserts a one-line error and returns that line."""

    def run(*arguments):
        output = run_command(*arguments)
        assert output.status == 1
        assert output.err.startswith("cda: error: ") and output.err.count("\n") == 1
        return output.err

    return run


@pytest.fixture
def image_directory():
    """Sources a and b, an unlabelled probe p, and a labelled domain z to score."""
    return write_domains(Path("photos"), labelled="abz", unlabelled="p")


@pytest.fixture
def table_file():
    """Write the table t.csv, which `TABLE_FLAGS` reads."""
    Path("t.csv").write_text("".join(",".join(row) + "\n" for row in make_sensor_rows()), "utf-8")


@pytest.fixture
def server(tmp_path):
    """Serve `directory` at the loopback address `url`, and record the paths in `requests`.

    Setting `byte_limit` truncates each response body to that many bytes.
    """
    state = SimpleNamespace(directory=tmp_path / "served", requests=[], byte_limit=None)
    state.directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            state.requests.append(self.path)
            output.write(source.read(state.byte_limit))

        def log_message(self, *_):
            pass

    handler = partial(Handler, directory=state.directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{http.server_port}/"
        yield state
        http.shutdown()


REAL_DATA = os.environ.get("CDA_TEST_DATA") and Path(os.environ["CDA_TEST_DATA"]).resolve()


@pytest.fixture
def real_data():
    return REAL_DATA or pytest.skip("set CDA_TEST_DATA to a directory with smallNORB and EMNIST")
