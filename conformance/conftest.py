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
    def count(outcome):
        reports = terminalreporter.stats.get(outcome, [])
        return Counter(tuple(value) for report in reports for key, value in report.user_properties if key == "machine")

    passed, skipped = count("passed"), count("skipped")
    if passed or skipped:
        terminalreporter.section("conformance")
    for target, absent in sorted(passed + skipped):
        line = f"{target}: {passed[target, absent]} cases passed, {skipped[target, absent]} do not apply to it"
        caveat = f". NONE ON HARDWARE: they were compiled, and their lowered programs interpreted ({absent})"
        terminalreporter.line(line + caveat * bool(absent))
