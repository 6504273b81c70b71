"""What every test shares: one cache, the devices to run on, and public data."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The references are small, and idle threads of NumPy and torch would spin on the other workers' cores.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
gc.set_threshold(100_000, 50)  # with torch loaded, each full collection takes half a second

settings.register_profile(
    "dnnjit", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dnnjit")
pytest.register_assert_rewrite("tests.support")

SIMULATED = ("sim:gfx90a", "sim:gfx942", "sim:gfx950", "sim:gfx1030", "sim:gfx1100", "sim:gfx1201", "sim:sm_90")
# One device for each way of emitting a matrix product: registers, MFMA and WMMA.
SAMPLE = ("cpu", "sim:gfx942", "sim:gfx1100")


def pytest_addoption(parser):
    parser.addoption("--device", help="run the tests that take a device on this one alone, such as hip or cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(*names, in_turn=False): those of a test's devices that are not slow")
    # xdist's workers start later and inherit the variable, so they share the cache.
    if "DNNJIT_CACHE_DIR" not in os.environ:
        folder = os.environ["DNNJIT_CACHE_DIR"] = tempfile.mkdtemp(prefix="dnnjit-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    for name in ("DNNJIT_BUNDLE", "DNNJIT_NO_COMPILE", "DNNJIT_LOG_GRAPH_DIR"):
        os.environ.pop(name, None)
    os.environ["DNNJIT_DEVICE"] = config.getoption("--device") or "cpu"


def pytest_collection_finish():
    gc.freeze()


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on every device, those outside its sample being slow.

    `@pytest.mark.devices(...)` gives a test its own sample. With `in_turn=True`, each of its cases takes one of them.
    """
    if "device" not in metafunc.fixturenames or _is_parametrized(metafunc, "device"):
        return
    if chosen := metafunc.config.getoption("--device"):
        return metafunc.parametrize("device", [chosen])
    marker = metafunc.definition.get_closest_marker("devices")
    sample = marker.args if marker else SAMPLE
    is_quick = metafunc.config.getoption("markexpr") == "not slow"  # thousands of cases need not be made at all
    devices = dict.fromkeys(sample if is_quick else ("cpu", *SIMULATED, *sample))
    metafunc.parametrize("device", [pytest.param(d, marks=() if d in sample else pytest.mark.slow) for d in devices])


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Leaves each case of a test marked `in_turn` quick on one device."""
    items, cases = (yield), {}
    for item in items if isinstance(items, list) else ():
        marker = item.get_closest_marker("devices")
        if marker and marker.kwargs.get("in_turn") and not item.config.getoption("--device"):
            others = dict(item.callspec.params)
            if others.pop("device") != marker.args[cases.setdefault(repr(others), len(cases)) % len(marker.args)]:
                item.add_marker(pytest.mark.slow)
    return items


def _is_parametrized(metafunc, name):
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0]
        if name in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


@pytest.fixture(scope="session")
def test_data():
    """The folder of public graphs, MIOpenDriver lines and matrix layouts."""
    folder = os.environ.get("DNNJIT_TEST_DATA")
    if not folder:
        pytest.skip("DNNJIT_TEST_DATA does not name the folder of public test data")
    assert Path(folder).is_dir(), f"DNNJIT_TEST_DATA names {folder}, which is not a folder"
    return Path(folder)
