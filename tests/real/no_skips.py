"""The plugin of `scripts/test --real`: a `real` test that would skip fails instead."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.get_closest_marker("real"):
        _fail_if_skipped(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A module that skips itself, as with `importorskip`, never gets as far as its markers."""
    report = yield
    _fail_if_skipped(report)
    return report


def _fail_if_skipped(report):
    if not report.skipped or hasattr(report, "wasxfail"):
        return
    _, _, reason = report.longrepr
    # The corpus is the one piece that the script cannot install.
    if "GATEWAY_CORPUS" not in reason:
        report.outcome = "failed"
        report.longrepr = f"Nothing may be missing under --real. {reason}"
