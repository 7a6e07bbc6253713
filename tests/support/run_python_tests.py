#!/usr/bin/python3
"""Runs tests/*/*_test.py, and ends with the tally that tools/test adds up."""

import os
import sys
import unittest
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, os.getcwd())

modules = [
    ".".join(path.with_suffix("").parts) for path in sorted(Path().glob("tests/*/*_test.py"))
]
result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromNames(modules))
# A case counts once, however many of its subtests fail.
failed = len({getattr(case, "test_case", case).id() for case, _ in result.failures + result.errors})
skipped = len(result.skipped)
print(f"cases: {result.testsRun - failed - skipped} passed, {failed} failed, {skipped} skipped")
sys.exit(not result.wasSuccessful())
