import os
import re

import pytest

from cluster import OPERATOR_NAMESPACE, Deployed, kubectl, manifest

collect_ignore = ["cache", "state", "tools"]  # Whole file systems, with links back to their roots.


def pytest_sessionstart():
    # Anywhere else, kubectl might reach a cluster that matters.
    if not os.environ.get("SPECDECODE_LOCAL_CLUSTER"):
        pytest.exit("These tests need the local cluster. Run: make e2e", returncode=4)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    _fail_a_skip_in_ci(report)
    if report.failed:
        state = kubectl("get", "sdd", "-o=yaml") + kubectl("get", "pods", "--all-namespaces")
        log = kubectl("logs", "-n", OPERATOR_NAMESPACE, "-l=app.kubernetes.io/name")
        report.sections += [("cluster", state), ("operator", log)]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_a_skip_in_ci(report)
    return report


def _fail_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips no e2e test: {report.longrepr}"


@pytest.fixture
def name(request):
    """For this test's objects, which are deleted after it."""
    name = re.sub("[^a-z0-9]+", "-", request.node.name.removeprefix("test_").lower())
    name = name[:50].strip("-")
    yield name
    kubectl("delete", "sdd,service,secret", name, "--ignore-not-found")


@pytest.fixture
def deploy(name):
    def apply(**spec):
        kubectl("apply", "-f-", stdin=manifest(name, **spec))
        return Deployed(name)

    return apply
