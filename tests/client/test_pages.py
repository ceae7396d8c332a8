"""What the manual's prose names must exist."""

import inspect
import re

from enginehouse.cli import command_parser
from enginehouse.nemo import TensorRTLLM
from tests.client.manual import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_somewhere():
    known = {page: anchors(page) for page in PAGES}
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in known[target])
    ]
    assert broken == []


def test_the_migration_page_names_every_argument_of_the_exporter():
    methods = ("__init__", "export", "export_hf_model", "convert_to_safe_tensors", "build", "refit")
    arguments = {name for method in methods for name in inspect.signature(getattr(TensorRTLLM, method)).parameters}
    named = set(re.findall(r"`(\w+)`", prose(ROOT / "docs/migration.md")))
    assert arguments - named == {"self", "earlier_names"}


def test_the_flags_offered_to_users_of_vllm_are_those_of_serve():
    ours = re.findall(r"^\| `--.*? \| (.*) \|$", prose(ROOT / "docs/vllm.md"), re.MULTILINE)
    offered = set(re.findall(r"`(--[\w-]+)", " ".join(ours)))
    assert len(offered) > 15
    assert offered <= set(command_parser("serve").flags)
