"""The Python examples in the docs run, and their links lead somewhere.

A page's examples run in order, each with the names that earlier ones made. `given` supplies what the reader would.
"""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import foregrad

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- needs nvcc -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu().mean()


def given(page):
    model, batch = Model(8, 8), torch.randn(4, 8)
    names = {"torch": torch, "foregrad": foregrad, "model": model, "net": Model(8, 8), "batch": batch}
    names |= {"loss_fn": model.forward, "fn": torch.sin, "args": (batch,), "my_pass": torch.fx.GraphModule.recompile}
    names |= {"a": batch.clone(), "b": batch.clone(), "c": batch.clone(), "optimizer": torch.optim.SGD([model.weight])}
    names |= {"op": torch.ops.aten.sin.default, "example_args": (batch,), "example_kwargs": {}}
    names |= {"classifier": torch.nn.Linear(8, 3), "labels": torch.tensor([0, 2, 1, 1])}
    if page.stem == "c-operators":
        shutil.copy(ROOT / "examples/operators/my_ops.c", "ops.c")
        Path("helpers.c").write_text("int helper(void) { return 0; }\n")
        names["text"] = Path("ops.c").read_text()
    if page.stem == "devices":
        sys.path.append(str(ROOT / "examples/npu"))
        names |= {
            "chip": __import__("chip").Chip(),
            "mm": lambda a, b: NotImplemented,
            "relu": lambda x: NotImplemented,
        }
    if page.stem == "training":
        names["transformers"] = __import__("transformers")
    return names


def run_examples(page):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        names, text = given(page), page.read_text()
        for block in BLOCK.finditer(text):
            needs_nvcc, language, code = block.groups()
            if language == "yaml":
                Path("myops.yaml").write_text(code)
            elif language == "python":
                compiled = compile("\n" * text.count("\n", 0, block.start(3)) + code, str(page), "exec")
                if not needs_nvcc:  # tests/gpu has its like
                    exec(compiled, names)


@pytest.mark.slow
def test_examples_run():
    command = [sys.executable, "-Werror::UserWarning", __file__]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    statuses = json.loads(result.stdout.splitlines()[-1])
    assert "tutorial.md" in statuses and statuses == dict.fromkeys(statuses, 0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]


if __name__ == "__main__":
    import torch._dynamo  # once for all pages

    statuses = {}
    for page in (page for page in PAGES if "```python" in page.read_text()):
        # Operators and devices stay registered, so each page gets a process.
        (process := multiprocessing.get_context("fork").Process(target=run_examples, args=(page,))).start()
        process.join()
        statuses[page.name] = process.exitcode
    print(json.dumps(statuses))
