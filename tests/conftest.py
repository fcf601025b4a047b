import gc
import importlib.util
import logging
import os
import re
import shutil
import signal
import sys
import uuid
from pathlib import Path

import pytest

from harness import processes

# With IBSYNC_TEST_ALL=1, as in CI, a test that lacks one of these fails and does not skip.
NEEDS = {
    "hosts": ("ip", "tc", "nft", "ethtool"),
    "verbs": ("qemu-system-x86_64", "busybox", "cpio", "depmod", "ibv_devices", "apt-get"),
    "launchers": ("mpirun",),
    "stand_in": ("cc",),
}
BARE_TORCH_LACKS = "bs4|cramjam|cv2|google_crc32c|h5py|lmdb|rich|simplejpeg"
LONG = {"test_sanitizers", "test_examples", "test_lenet", "test_simulator", "test_install"}
# These, the long ones and all that need root or other programs are left out of `make test-fast`.
SLOW = {
    "caffe/layers/test_export.py",
    "caffe/test_public_files.py",
    "cluster/test_peers.py",
    "collectives/test_backend.py",
    "collectives/test_datagrams.py",
    "collectives/test_failures.py",
    "faults/test_snapshot_kills.py",
    "integrations/test_accelerate.py",
    "integrations/test_transformers.py",
    "integrations/test_lightning.py",
    "library/test_sync_faults.py",
    "library/test_weight_copies.py",
    "library/test_wrapped_failures.py",
    "library/test_wrapped_models.py",
    "train/test_bench.py",
    "train/test_blocked_log.py",
    "train/test_emergency_snapshots.py",
    "train/test_hung_solvers.py",
    "train/test_rejoining.py",
    "train/test_signals.py",
    "train/test_stability.py",
}


def pytest_configure():
    folders = [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"]
    os.environ["PATH"] = os.pathsep.join(folders)
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # The other workers need the cores.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # In a shell's background it is ignored, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Unbuffered, `print` writes word by word, and another thread's log can split a line.
    os.environ.pop("PYTHONUNBUFFERED", None)
    os.environ["IBSYNC_KEY"] = "the tests' key"  # The user's own file is left alone.
    for name in [name for name in os.environ if name.startswith(("NCCL_IB_", "NCCL_SOCKET_"))]:
        del os.environ[name]  # ibsync honours them, and a cluster's would steer the tests.


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that may have such tests."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return not re.search(r"mark\.gpu|[( ]device[,)]", collection_path.read_text()) or None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_for_lack_of_package((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_for_lack_of_package((yield), item)


def _skip_for_lack_of_package(report, node):
    """`-m gpu` also runs beside a bare torch, where some of ibsync's own needs are not met."""
    if report.failed and node.config.option.markexpr == "gpu":
        found = re.search(rf"No module named '({BARE_TORCH_LACKS})'", report.longreprtext)
        if found and not importlib.util.find_spec(found[1]):
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {found[1]}")
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each file stays with one worker, and so do the verbs tests. The longest go first."""
    items.sort(key=lambda item: (not item.get_closest_marker("verbs"), item.path.stem not in LONG))
    for item in items:
        group = "verbs" if item.get_closest_marker("verbs") else _file_of(item)
        item.add_marker(pytest.mark.xdist_group(group))
        needs_more = any(map(item.get_closest_marker, [*NEEDS, "install", "real_caffe"]))
        if needs_more or item.path.stem in LONG or _file_of(item) in SLOW:
            item.add_marker(pytest.mark.slow)


def _file_of(item):
    return str(item.path.relative_to(Path(__file__).parent))


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through all of torch's objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA device")
    for marker, programs in NEEDS.items():
        if item.get_closest_marker(marker):
            missing = [name for name in programs if not shutil.which(name)]
            if marker == "hosts" and os.geteuid():
                missing.append("root")
            if marker in ("verbs", "stand_in") and not _has_verbs():
                missing.append("a build with the verbs headers")
            if missing:
                give_up = pytest.fail if os.environ.get("IBSYNC_TEST_ALL") else pytest.skip
                give_up(f"needs {', '.join(missing)}; .ci/run installs all that the tests need")


def _has_gpu():
    import torch

    return torch.cuda.device_count() > 0


@pytest.fixture
def gpu(monkeypatch):
    """GPU 0 without TF32, whose error would hide ours."""
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device("cuda:0")


def _has_verbs():
    import ibsync.engine

    return any(Path(ibsync.engine.__file__).parent.glob("_verbs.*.so"))


@pytest.fixture(autouse=True, scope="session")
def _shared_state(tmp_path_factory):
    """For the jobs of fixtures that outlive one test. The user's own folder is left alone."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _plain_log():
    """Commands that ran in this process have taken the log over, and caplog needs it back."""
    log = logging.getLogger("ibsync")
    log.handlers, log.propagate = [], True


@pytest.fixture(autouse=True)
def _own_state(tmp_path_factory, monkeypatch):
    """No test's ranks remember another test's job."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / uuid.uuid4().hex))


@pytest.fixture(autouse=True)
def _end_processes():
    earlier = len(processes.started)  # Those of fixtures that outlive one test.
    yield
    while len(processes.started) > earlier:
        processes.started.pop().end()


def pytest_sessionfinish():
    while processes.started:
        processes.started.pop().end()


@pytest.fixture(autouse=True)
def _without_a_solvers_interface():
    """A solver's process sets it for NCCL. Tests that play one must not pass it to later jobs."""
    yield
    os.environ.pop("NCCL_SOCKET_IFNAME", None)
