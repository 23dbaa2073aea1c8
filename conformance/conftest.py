"""Runs each case on each target, and hands what it ran to the table."""

import os
from pathlib import Path

import pytest

import refcomp
from conformance.runner import Machine
from conformance.table import Table, observation
from refcomp.driver.backends import backend_names, find_target


def pytest_addoption(parser):
    parser.addoption("--target", action="append", help="a target to test; repeat it for more (default: every back end)")
    parser.addoption("--hardware", action="store_true", help="fail where a target's code cannot run on this machine")
    parser.addoption("--table", metavar="FILE", help="write the conformance table in full, or with - print it")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # one of xdist's processes
        return
    for target in config.getoption("target", None) or ():
        try:
            find_target(target)
        except refcomp.TargetError as error:
            raise pytest.UsageError(f"--target: {error}") from None
    path = config.getoption("table", None)
    if path not in (None, "-") and (Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK)):
        raise pytest.UsageError(f"--table: cannot write {path}")
    config.pluginmanager.register(Table(path))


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
    return found


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and "machine" in (given := item.funcargs):
        case_id = given["case"]["id"] if "case" in given else given.get("instruction_name")
        report.conformance = observation(given["machine"], case_id)
    return report
