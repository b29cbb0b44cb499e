"""Runs rdma-core's Python tests in the guest, and holds each outcome against the lists beside this file.

`cargo xtask upstream` starts it; docs/upstream-tests.md describes the lists.
"""

import argparse
import collections
import enum
import fnmatch
import importlib
import json
import os
import pathlib
import signal
import sys
import tempfile
import time
import unittest

SUITE = pathlib.Path("/usr/share/doc/rdma-core/tests")
LISTS = pathlib.Path(__file__).parent
LINK = os.environ["MLX5_VM_LINK"]
# On Ethernet, the RoCE v2 GID of the IPv4 address.
GID_INDEX = {"ib": 0, "eth": 3}
SECONDS_PER_TEST = 180


class Outcome(enum.StrEnum):
    PASS = "pass"
    SKIP = "skip"
    FAIL = "fail"


def read_list(name: str) -> list[str]:
    """The tests, or patterns, that a list gives for this link type."""
    lines = (line.partition("#")[0].split() for line in (LISTS / name).read_text().splitlines())
    return [test for links, test in filter(None, lines) if LINK in links.split(",")]


def matches(test: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(test, pattern) for pattern in patterns)


def load_tests() -> dict[str, unittest.TestCase]:
    sys.path[:0] = [str(SUITE), str(SUITE.parent)]
    sys.argv[1:] = ["--dev", os.environ["MLX5_TEST_DEVICE"], "--gid", str(GID_INDEX[LINK])]
    importlib.import_module("args_parser").parser.parse_args()
    suites = (
        suite
        for module in importlib.import_module("tests").__test_modules__
        for suite in unittest.defaultTestLoader.loadTestsFromModule(module)
    )
    return {test.id().removeprefix("tests."): test for suite in suites for test in suite}


def run_here(test: unittest.TestCase) -> tuple[Outcome, str]:
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    if not result.wasSuccessful():
        return Outcome.FAIL, "".join(trace for _, trace in result.errors + result.failures)
    if result.skipped:
        return Outcome.SKIP, result.skipped[0][1]
    return Outcome.PASS, ""


def run_apart(test: unittest.TestCase) -> tuple[Outcome, str]:
    """Runs a test in a process group of its own, so that a crash or a hang costs only that test."""
    with tempfile.TemporaryFile("w+") as report, tempfile.TemporaryFile("w+") as output:
        child = os.fork()
        if child == 0:
            try:
                os.setpgid(0, 0)
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                signal.alarm(SECONDS_PER_TEST)
                json.dump(run_here(test), report)
                report.flush()
            finally:
                os._exit(0)
        # Leaving the child unreaped keeps its group alive until the stragglers are killed.
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.killpg(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report.seek(0)
        output.seek(0)
        written = report.read()
        outcome, detail = json.loads(written) if written else (Outcome.FAIL, f"died with status {status}\n")
        return Outcome(outcome), detail + output.read() if outcome == Outcome.FAIL else detail


def complaint(outcome: Outcome, must_pass: bool, must_fail: bool) -> str | None:
    if must_pass and outcome != Outcome.PASS:
        return "must-pass.txt lists it, and it did not pass"
    if outcome == Outcome.FAIL and not must_fail:
        return "it failed, and known-failures.txt gives no cause"
    if outcome == Outcome.PASS and not must_pass:
        return "it passed: move it to must-pass.txt"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the tests whose names contain one of these")
    wanted = [f"*{pattern}*" for pattern in parser.parse_args().patterns or [""]]
    must_pass, must_fail = read_list("must-pass.txt"), read_list("known-failures.txt")
    tests = load_tests()
    complaints = [f"{name}: the suite has no such test" for name in must_pass if name not in tests]
    complaints += [
        f"{pattern}: no test matches" for pattern in wanted + must_fail if not fnmatch.filter(tests, pattern)
    ]
    counts: collections.Counter[Outcome] = collections.Counter()
    for name, test in tests.items():
        if not matches(name, wanted):
            continue
        start = time.monotonic()
        outcome, detail = run_apart(test)
        counts[outcome] += 1
        problem = complaint(outcome, name in must_pass, matches(name, must_fail))
        reason = f": {detail}" if outcome == Outcome.SKIP else ""
        print(f"{outcome} {name} ({time.monotonic() - start:.1f} s){reason}", flush=True)
        if problem:
            complaints.append(f"{name}: {problem}")
            print(detail if outcome == Outcome.FAIL else "", end="", flush=True)
    for line in complaints:
        print("UNEXPECTED", line)
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome)
    print(f"rdma-core's tests on {LINK}: {totals}; {len(complaints)} unexpected")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
