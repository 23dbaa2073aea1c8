"""Runs each case on each target, and reports what did not run on hardware."""

from collections import Counter

import pytest

from conformance.runner import Machine
from refcomp.driver.backends import backend_names


def pytest_addoption(parser):
    parser.addoption("--target", action="append", help="a target to test; repeat it for more (default: every back end)")
    parser.addoption("--hardware", action="store_true", help="fail where a target's code cannot run on this machine")


def pytest_generate_tests(metafunc):
    if "machine" in metafunc.fixturenames:
        metafunc.parametrize(
            "machine", metafunc.config.getoption("target", None) or list(backend_names()), indirect=True
        )


@pytest.fixture
def machine(request):
    found = Machine(request.param)
    if found.absent and request.config.getoption("hardware", False):
        pytest.fail(f"{request.param}: {found.absent}")
    request.node.user_properties.append(("machine", (request.param, found.absent or "")))
    return found


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    counts = Counter(tuple(value) for report in passed for key, value in report.user_properties if key == "machine")
    if counts:
        terminalreporter.section("conformance")
    for (target, absent), count in sorted(counts.items()):
        caveat = f", NONE ON HARDWARE ({absent}); they were compiled, and their lowered programs interpreted"
        terminalreporter.line(f"{target}: {count} cases passed{caveat if absent else ''}")
