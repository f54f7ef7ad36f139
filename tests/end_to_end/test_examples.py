"""The example scripts and notebooks run and print the expected results.

Each test is named ``test_<file stem>``, which `test_every_example_has_matching_test` checks.
"""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_example(monkeypatch):
    """Return a function that runs a script, checks for its figure, and returns its stdout."""
    monkeypatch.setenv("MPLBACKEND", "Agg")

    def run_script(name, *arguments, saves_figure=True):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        process = subprocess.run(command, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        assert Path(f"{name}.png").exists() == saves_figure
        return process.stdout

    return run_script


def execute_notebook(name):
    """Run a notebook, check that it has at least three figures, and return its text output."""
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    cells = NotebookClient(notebook, timeout=300).execute().cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
    return "\n".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


def parse_numbers(text, phrase):
    """Parse the numbers on the first line that contains `phrase`, excluding `phrase` itself."""
    line = next(line for line in text.splitlines() if phrase in line).replace(phrase, " ")
    return list(map(float, re.findall(r"[-+]?\d+\.?\d*(?:e[-+]\d+)?", line.replace(",", ""))))


def test_every_example_has_matching_test():
    for path in [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.ipynb")]:
        assert f"test_{path.stem}" in globals()


def test_quick_start(run_example):
    assert parse_numbers(run_example("quick_start"), "relative error")[-1] < 0.03


def test_crowd_votes(run_example):
    output = run_example("crowd_votes")
    majority_accuracy, majority_model_accuracy = parse_numbers(output, "majority vote")
    consensus_accuracy, consensus_model_accuracy = parse_numbers(output, "consensus")
    assert consensus_accuracy > majority_accuracy + 0.15
    assert consensus_model_accuracy > majority_model_accuracy
    assert parse_numbers(output, "Correlation")[0] > 0.95


def test_dask_cluster(run_example):
    assert parse_numbers(run_example("dask_cluster", saves_figure=False), "differ")[-1] < 1e-9


def test_mnist_lissa(run_example):
    assert parse_numbers(run_example("mnist_lissa"), "Default")[-1] >= 0.999


def test_tune_lissa(run_example):
    text = run_example("tune_lissa")
    assert parse_numbers(text, "LiSSA()")[-2] >= 0.99 and parse_numbers(text, "winner")[-2] >= 0.99


def test_group_gap(run_example):
    table = run_example("group_gap").split("refit\n")[1]
    dropped, estimate, refit = parse_numbers(table, " ")
    assert dropped == 1 and refit < 0 and estimate == pytest.approx(refit, rel=0.03)


def test_robust_coefficient(run_example):
    text = run_example("robust_coefficient")
    _, effect, p_value = parse_numbers(text, "as observed")
    assert effect > 0 and p_value < 0.05
    dropped, _, p_value = parse_numbers(text, "significance changed")
    assert dropped <= 4 and p_value > 0.05
    dropped, effect, _ = parse_numbers(text, "sign changed")
    assert dropped <= 16 and effect < 0


def test_data_sources(run_example):
    text = run_example("data_sources")
    assert "Drop ['scraped'] and buy ['careful']" in text
    assert parse_numbers(text, "drop and buy") < min(
        parse_numbers(text, "as we are"), parse_numbers(text, "buy everything")
    )


def test_boosted_trees(run_example):
    text = run_example("boosted_trees")
    flagged, found, flipped = parse_numbers(text, "flagged")
    assert found > 0.6 * flagged and found > 0.4 * flipped
    (win_count, harmful_delta), (_, random_delta) = (
        parse_numbers(text, "most harmful"),
        parse_numbers(text, "random"),
    )
    assert win_count >= 17 and harmful_delta < -2 * abs(random_delta)


def test_embedding_probe(run_example):
    for module in ("huggingface_hub", "onnxruntime", "tokenizers"):
        pytest.importorskip(module, reason="needs the 'embeddings' extra")
    # To avoid downloading 20 Newsgroups, use docstrings labelled by their twenty modules.
    modules = """argparse asyncio.base_events calendar codecs datetime decimal difflib ftplib
        imaplib inspect ipaddress logging mailbox pathlib pdb socket statistics tarfile
        threading unittest.case"""
    for module in map(import_module, modules.split()):
        members = list(vars(module).values())
        members += [m for c in members if inspect.isclass(c) for m in vars(c).values()]
        texts = {member.__doc__ or "" for member in filter(inspect.isroutine, members)}
        (module_directory := Path("posts", module.__name__)).mkdir(parents=True)
        for i, text in enumerate(sorted(t for t in texts if len(t.split()) >= 10)[:30]):
            (module_directory / f"{i}.txt").write_text(text, encoding="utf-8")

    text = run_example("embedding_probe", "--folder", "posts")
    classes, accuracy = parse_numbers(text, "test accuracy")
    assert classes == 20 and accuracy > 50
    assert len(re.findall(r"^-\d\.\d\d  ", text, re.MULTILINE)) == 5
    assert re.search(r"filed under (\S+):", text)[1] != re.search(r"says (\S+)\.\n", text)[1]
    flagged, found, changed = parse_numbers(text, "posts flagged")
    # Docstrings often fit another module too, so many with unchanged labels are flagged.
    assert found > 0.5 * changed and found > 0.15 * flagged


def test_clean_text():
    text = execute_notebook("clean_text")
    flagged, found = parse_numbers(text, "rows are flagged")
    assert found > 0.5 * flagged
    gain, _, low, high = parse_numbers(text, "Gain in accuracy")
    assert 0 < low < gain < high
    estimate, refit = parse_numbers(text, "by refitting")
    assert refit < 0 and estimate == pytest.approx(refit, rel=0.05)


def test_odd_digits():
    text = execute_notebook("odd_digits")
    _, _, before, after = parse_numbers(text, "not as")
    assert before != after
