"""The manual's code runs, and prints what the manual says. `.ci/run` runs its shell commands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import remarg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def words(texts, number=float):
    split = " ".join(texts).replace(",", " ").replace("[", " ").replace("]", " ").split()
    return [number(word) if re.fullmatch(r"-?\d+\.\d+", word) else word for word in split]


def roughly(word):
    """Allow for rounding in the last digit shown, or in the third decimal."""
    return pytest.approx(float(word), abs=2 * 10.0 ** -min(3, len(word.split(".")[1])))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_page_prints_what_it_shows(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")))
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert words([printed]) == words(blocks(page, "text"), roughly)


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in remarg.__all__ if not re.search(rf"`{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_a_saved_fit_and_posterior_serve_in_a_new_process(tmp_path):
    first, *_, last = blocks(ROOT / "docs" / "recipes.md", "python")
    model, show = first[: first.index("fit = ")], "print(*{}.params['beta'])"
    saving, opening = last.split("lik = ")
    runs = [
        f"{first}\n{saving}\n{show.format('fit')}",
        f"{model}\nimport arviz as az\nlik = {opening[: opening.index('print')]}\n"
        f"assert table.notna().all().all()\n{show.format('again')}",
    ]
    saved, opened = (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        for code in runs
    )
    assert words([opened]) == pytest.approx(words(saved.splitlines()[-1:]), abs=1e-3)
