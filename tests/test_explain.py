"""`foregrad.explain`, its page in a browser, and TORCH_COMPILE_DEBUG."""

import copy
import html
import os
import re
import subprocess
import sys

import pytest
import test_models
import torch
from browser import in_browser
from oracle import ENTRIES, compare, compiled_variants, leaf, strict
from torch import nn
from torch.utils.checkpoint import checkpoint

import foregrad

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()


def layer(x, weight):
    hidden = (x @ weight).tanh()
    ordered = hidden.sort(1).values
    return checkpoint(lambda x: (x * 2).exp().sin(), ordered, use_reentrant=False).sum() + (hidden + 1).square().sum()


def line_of(text):
    with open(__file__) as file:
        return next(number for number, line in enumerate(file, 1) if line.strip().startswith(text))


def text_under(heading, explanation):
    section = explanation.html.partition(f"<h3>{heading}")[2].partition("<h3>")[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", section)).split())


@pytest.mark.parametrize("entry", [None, *ENTRIES])
def test_what_it_shows(entry, capsys, tmp_path):
    explanation = foregrad.explain(strict(layer, entry) if entry else layer, leaf(64, 32), weight=leaf(32, 48))
    assert explanation.path == tmp_path / "foregrad_explain_layer.html"
    assert explanation.path.read_text() == explanation.html
    assert capsys.readouterr().out == f"{explanation}\nThe page is {explanation.path}\n"
    assert "aten.sort" in explanation.summary
    assert "hidden = (x @ weight).tanh()" in text_under("Source", explanation)
    assert re.search("forward.*aten.tanh.default.*backward.*aten.tanh_backward", text_under("Traced", explanation))
    assert "tanh" in text_under("Generated code", explanation)
    assert re.search(rf"ms 1 aten.sort\S* test_explain.py:{line_of('ordered =')} ", text_under("Left to", explanation))
    assert "24.0 KiB 1 aten.sort" in text_under("Saved", explanation)
    recomputed = text_under("Recomputed", explanation)
    assert re.search(r"prim.add: \S+\[64, 48\] \S+ fused, that costs less", recomputed)
    assert entry != "dynamo" or re.search(r"prim.exp: \S+ 48\] \S+ it is inside a checkpoint", recomputed)
    assert "<rect" in explanation.html and not re.search(r"\b(src|href)=", explanation.html)
    assert html.escape(explanation.html) in explanation._repr_html_()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total = self.total + x.mul_(2).sum()
        return self.layers(x)


@pytest.mark.parametrize("tool", [foregrad.explain, foregrad.check])
@pytest.mark.parametrize("entry", [None, *ENTRIES])
def test_nothing_is_left_changed(tool, entry):
    model, x = Counting(), torch.randn(4, 8)
    compiled = strict(model, entry) if entry else model
    compiled(x).sum().backward()

    def state():
        return copy.deepcopy((model.state_dict(), x, [p.grad for p in model.parameters()], torch.get_rng_state()))

    before = state()
    tool(compiled, x)
    compare(before, state(), rtol=0, atol=0)
    with compiled_variants() as variants:
        compiled(x)
    assert not variants


def test_why_a_direct_trace_was_compiled_again(caplog):
    caplog.set_level("INFO", "foregrad")
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    compiled = strict(lambda x, scale: model(x) * scale)
    compiled(torch.ones(2, 3), 1)
    compiled(torch.ones(5, 3), 1)
    compiled(leaf(5, 3), 1)
    compiled(leaf(5, 3), 7)
    with torch.no_grad():
        compiled(leaf(5, 3), 7)
    model.eval()
    torch.autograd.grad(compiled(x := leaf(5, 3), 7).sum(), x, create_graph=True)
    reasons = [
        "tensor 0 has shape (5, 3), where it had (2, 3)",
        "tensor 0 has requires_grad True, where it had False",
        "an argument is 7, where it was 1",
        "grad mode changed",
        "model.1.training changed",
    ]
    shown = text_under("Recompilations", foregrad.explain(compiled, x, 7))
    assert re.findall(r"because (.*?)\.(?!\w)", shown) == re.findall(r"because (.*?)\.(?!\w)", caplog.text) == reasons
    assert "create_graph=True" in shown


def test_graph_breaks_and_dynamos_guards():
    def function(x, flag):
        x = x.sin() if flag == "sine" else x.cos()
        torch._dynamo.graph_break()
        return x.exp().sum()

    compiled = strict(function, "dynamo")
    compiled(leaf(3), "sine")
    explanation = foregrad.explain(compiled, leaf(3), "other")
    assert explanation.html.count("<details") == 2
    assert f"test_explain.py:{line_of('torch._dynamo.graph_break')} ends this graph" in explanation.summary
    assert re.search("Dynamo compiled it again: .*flag == 'sine'", explanation.summary)


def test_what_runs_eagerly_is_said():
    with pytest.warns(foregrad.FallbackWarning):
        explanation = foregrad.explain(lambda x: x if x.sum() > 0 else -x, leaf(3))
    assert "needs the value of a tensor" in text_under("Runs eagerly", explanation)


@pytest.mark.parametrize(
    "settings", [{"dynamic": True}, {"memory_budget": "min"}, {"entry": "fx"}, {"random": "fused"}], ids=str
)
def test_other_kinds_of_plan(settings):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.GELU(), nn.Dropout())))
    explanation = foregrad.explain(strict(model, **settings), torch.randn(100, 32))
    assert "aten.gelu_backward" in text_under("Traced", explanation)
    assert ("memory_budget" in explanation.html) == ("memory_budget" in settings)


def test_inference_and_a_second_derivative():
    assert "0.0 KiB saved" in foregrad.explain(torch.sin, torch.ones(3)).summary

    def slope(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].square().sum()

    assert "backward" in foregrad.explain(slope, leaf(3)).summary


def test_what_cannot_be_explained():
    with pytest.raises(TypeError, match="function or a module"):
        foregrad.explain(torch.ones(2))
    with pytest.raises(foregrad.ForegradError, match="Nothing reached foregrad"):
        foregrad.explain(torch.compile(layer, backend="eager"), leaf(2, 2), leaf(2, 2))


@pytest.mark.slow
def test_lines_operators_and_kernels_are_linked():
    script = """
        const click = (text, kind) => all(`[data-id^=${kind}]`).find((e) => e.textContent.includes(text)).click();
        const seen = (kind) => texts(`.linked[data-id^=${kind}]`).join(), code = () => texts(".kernel :not([hidden])");
        click("aten.tanh.default", "N");
        const fromNode = [seen("L"), seen("K"), ...code()];
        click("hidden.sort", "L");
        const fromLine = [seen("N"), seen("K")];
        click("aten.sort", "K");
        return [fromNode, fromLine, [seen("L"), seen("N"), ...code()]];
    """
    node, line, kernel = in_browser(foregrad.explain(layer, leaf(64, 32), leaf(32, 48)).path, script)
    assert "hidden =" in node[0] and "foregrad_tanh" in node[1] and "tanh_f32" in node[2]
    assert "aten.sort" in line[0] and "aten.tanh" not in line[0] and "aten.sort" in line[1]
    assert "ordered =" in kernel[0] and kernel[1].count("aten.") == 1 and "Choose one" in kernel[2]


@pytest.mark.slow
def test_markup_stays_text(tmp_path):
    markup = "</pre></title></script><img src=x onerror='window.ran=1'><script>window.ran=1</script>{{ 7 * 7 }}"
    (path := tmp_path / '<b onclick="x">é.py').write_text(f"def f(x, label):\n    return x.sin()  # {markup}\n")
    exec(compile(path.read_text(), str(path), "exec"), scope := {})
    scope["f"].__name__ = markup
    compiled = strict(scope["f"])
    for label in ("<i>", "<u>"):
        compiled(leaf(3), label)
    explanation = foregrad.explain(compiled, leaf(3), "<i>")
    script = 'return [window.ran ?? 0, all("img, b, i, u, [onclick]").length, document.title, document.body.innerText]'
    ran, elements, title, text = in_browser(explanation.path, script)
    assert (ran, elements, title) == (0, 0, f"foregrad: {markup}") and explanation.path.parent == tmp_path
    assert f"x.sin()  # {markup}" in text and path.name in text and "'<u>', where it was '<i>'" in text


@pytest.mark.slow
def test_a_language_model_fits_the_window():
    model, args = test_models.gpt2(dropout=True)
    script = """
        const kernel = all("[data-id^=K]").at(-2);
        kernel.click();
        const line = all(".linked[data-id^=L]")[0], [row, pane] = [line, line.parentNode].map((e) => e.getBoundingClientRect());
        return [row.top >= pane.top && row.bottom <= pane.bottom, document.documentElement.scrollWidth <= innerWidth];
    """  # noqa: E501
    assert in_browser(foregrad.explain(model, *args).path, script) == [True, True]


@pytest.mark.slow
def test_torch_compile_debug(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "x = torch.ones(5, requires_grad=True)\n"
        "torch.compile(lambda x: x.sin().sum(), backend='foregrad', options={'fallback': False})(x).backward()\n"
        "torch.testing.assert_close(x.grad, x.cos())\n"
    )
    subprocess.run([sys.executable, "train.py"], env=os.environ | {"TORCH_COMPILE_DEBUG": "1"}, check=True)
    (folder,) = tmp_path.glob("torch_compile_debug/*/foregrad/graph_0")
    texts = {path.name: path.read_text() for path in folder.iterdir()}
    assert "aten.cos" in texts["1_traced_backward_1.txt"] and "prim.cos" in texts["3_partitioned_backward_1.txt"]
    assert "train.py:3" in texts["4_fused_forward.txt"] and "sin_f32" in texts["6_kernels.txt"]
    assert re.search(r"\d ms</small>foregrad_cos", texts["explain.html"])
