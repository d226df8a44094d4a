"""The tutorial, the Python reference and the notebook run as written, but with a tiny model."""

import re
import shlex
import subprocess
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from safetensors.torch import load_file

from tests.making import ROOT, write

PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")])


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A working folder that has the package's files, as a clone does, and a cache of its own."""
    (tmp_path / "klaam_pipeline").symlink_to(ROOT / "klaam_pipeline")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("klaam_pipeline.storage.cache.HF_CACHE_HOME", tmp_path / "cache")
    return tmp_path


def shrink(code, tiny_model):
    code = code.replace("facebook/wav2vec2-base-960h", str(tiny_model))
    return re.sub(r'((?:num_hidden_layers|max_steps)"?(?:: |=))\d+', r"\g<1>2", code)


def code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
    return [(language, code) for language, code in blocks if language in languages]


def test_tutorial(clone, cli, tiny_model):
    for language, code in code_blocks("docs/tutorial.md", "sh", "yaml"):
        if language == "yaml":
            write(clone / "talks.yaml", shrink(code, tiny_model))
        elif code.startswith("klaam-pipeline"):
            exit_code, _, logged = cli(*shlex.split(code)[1:])
            assert exit_code == 0, logged
        else:
            subprocess.run(["bash", "-ec", code], check=True)
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    named_files = re.findall(r"`((?:runs|prepared)/[^`]+\.\w+)`", page)
    assert len(named_files) == 3
    for name in named_files:
        assert Path(name).is_file()


def test_python_reference(clone, tiny_model):
    _, copy_corpus = code_blocks("docs/tutorial.md", "sh")[0]
    subprocess.run(["bash", "-ec", copy_corpus], check=True)
    names = {}
    for _, code in code_blocks("docs/reference/python.md", "python"):
        exec(shrink(code, tiny_model), names)
    assert names["run"].step == 2
    assert names["trainer"].state.global_step == 2
    started_from = load_file(names["run"].output_dir / "model.safetensors")["lm_head.weight"]
    assert not torch.equal(names["model"].lm_head.weight, started_from)
    assert (clone / "corpora/labelled/klaam_labels.json").is_file()


@pytest.mark.slow
def test_notebook(clone, tiny_model):
    notebook = nbformat.read(ROOT / "notebooks/quickstart.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = shrink(cell.source, tiny_model)
    NotebookClient(notebook, timeout=300, skip_cells_with_tag="install").execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert re.search(r"WER [\d.]+%, CER [\d.]+%", printed)
    assert (clone / "runs/quickstart/model.safetensors").is_file()


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
