"""The manual's links, and the commands that it repeats from the build."""

import re

from families import FAMILIES
from runs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors_of(target), (page.name, name, anchor)


def test_the_contributors_pages_name_only_files_that_exist():
    pages = "docs/architecture.md", "docs/internals.md", "docs/gpus.md", "CONTRIBUTING.md"
    text = "".join((ROOT / name).read_text() for name in pages)
    folders = "base|comm|cuda|learner|policy|python|rollout|run|scripts|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", text)
    assert len(paths) > 30 and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_example_of_a_family_is_its_code_and_every_model_type_is_listed():
    [example] = re.findall(r"```cpp\n(.+?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    assert example in (ROOT / "policy/model/families/olmo.cc").read_text()
    source = (ROOT / "policy/model/model_config.cc").read_text()
    types = set(re.findall(r'{"(\w+)", {(?:families::|")', source))
    types -= {"qwen2_5_vl_text", "qwen3_vl_text"}  # which come only wrapped
    assert types == {case["model_type"] for case in FAMILIES.values()}
    assert [
        name for name in types if f"`{name}`" not in (ROOT / "docs/models.md").read_text()
    ] == []


def test_the_readme_lists_every_page():
    listed = re.findall(
        r"^\| \[.+?\]\(docs/(.+?)\)", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_the_install_commands_are_the_builds():
    page = (ROOT / "docs/installing.md").read_text()
    assert f"apt install {' '.join((ROOT / 'apt-packages.txt').read_text().split())}\n" in page
    [conda] = re.findall(r"^conda install .+", page, re.MULTILINE)
    assert f"{conda}\\n" in re.sub(r'"\s+"', "", (ROOT / "cmake/requirements.cmake").read_text())
