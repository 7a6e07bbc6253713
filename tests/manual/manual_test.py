"""Runs the manual's two whole programs, and follows its links."""

import os
import re
from pathlib import Path

import numpy as np

from tests.support.programs import ProgramTest

README = os.path.abspath("tests/manual/readme")
TUTORIAL = os.path.abspath("tests/manual/tutorial")
PAGES = [Path("README.md"), Path("CHANGELOG.md"), *sorted(Path("docs").glob("*.md"))]


def anchors_of(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)$", prose)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


class ManualTest(ProgramTest):
    def test_the_tutorial_prints_what_the_page_says(self):
        (printed,) = re.findall(r"(?s)```text\n(.*?)```", Path("docs/tutorial.md").read_text())
        turn = 2 * np.pi / 100
        amplitude = (1 - 0.2 * (4 - 2 * np.cos(turn) - 2 * np.cos(3 * turn))) ** 200
        self.assertEqual(printed.count(f"{amplitude:.6f}"), 2)
        for ranks in (0, 3):
            self.assertEqual(self.succeed(TUTORIAL, ranks=ranks), printed)

    def test_the_readmes_program_diffuses_a_field(self):
        u = np.random.default_rng(0).random((13, 7))
        np.save(self.folder / "heat.npy", u)
        for _ in range(100):
            around = sum(np.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            u += 0.2 * (around - 4 * u)
        self.assertEqual(self.succeed(README, ranks=4), f"mean {u.mean():g}\n")
        np.testing.assert_allclose(np.load(self.folder / "later.npy"), u, rtol=1e-12)

    def test_the_page_on_development_shows_the_operator_that_is_tested(self):
        # The block is marked "c++", which keeps it out of the samples: it is a whole file.
        (shown,) = re.findall(r"(?s)```c\+\+\n(.*?)```", Path("docs/development.md").read_text())
        self.assertEqual(shown, Path("tests/shardtensor/ops/example_operator.h").read_text())

    def test_links_between_pages_lead_somewhere(self):
        links = [
            (page, *link)
            for page in PAGES
            for link in re.findall(r"\]\(([\w/.]+\.(?:md|svg)|(?=#))#?([^)]*)\)", page.read_text())
        ]
        self.assertGreater(len(links), 50)
        for page, file, anchor in links:
            target = page.parent / file if file else page
            with self.subTest(page=page, target=target, anchor=anchor):
                self.assertTrue(target.exists())
                self.assertTrue(not anchor or anchor in anchors_of(target))
