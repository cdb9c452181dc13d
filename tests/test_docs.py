"""The manual's links lead somewhere, and its key reference is whole. test_manual.py checks what its pages say."""

import re
from pathlib import Path

from maxmoe.config.schema import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_its_page_and_heading():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_key_has_a_meaning_in_full_sentences():
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", (ROOT / "docs/keys.md").read_text(), re.MULTILINE)
    assert {key for key, _ in rows} >= Config.section_of_key().keys()

    def is_sentence(text):
        """A fragment such as "Or SEQ_MINOR" or "0: off" is short, or starts with a value."""
        return text[:1].isupper() and len(text.split()) >= 3 and not text.startswith(("Or ", "Empty:", "None:"))

    sentences = {key: re.split(r"\. ", meaning) for key, meaning in rows}
    assert {key: x for key, x in sentences.items() if not all(map(is_sentence, x)) or x[-1][-1] != "."} == {}
