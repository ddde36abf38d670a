"""A pytest plugin that prints each failure at once, so a run that is cut short still shows it."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo is not None:
        terminal = item.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write_line(str(call.excinfo.getrepr(style="short", truncate_args=True))[-3000:])
    return report
