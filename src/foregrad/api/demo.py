"""`foregrad demo`: train one small transformer eagerly and compiled, and compare the two."""

import copy
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn

from foregrad.errors import FallbackWarning

VOCABULARY, WIDTH, HEADS, LAYERS = 128, 128, 4, 3
BATCH, CONTEXT = 16, 64
# The runs round differently, and training amplifies that; a wrong gradient parts the curves by far more.
LOSS_TOLERANCE = 1e-3
CHART_ROWS, CHART_COLUMNS = 12, 60


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.to_qkv, self.from_heads = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = self.to_qkv(self.attention_norm(x)).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.from_heads(heads.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Predicts each next character, and returns the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, text: Tensor, following: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.characters(text) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), following.flatten())


def batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Passages of the language reference that Python carries for `help()`, and the same one character on."""
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    for _ in range(count):
        places = torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT)
        yield text[places], text[places + 1]


class Training:
    """One run, with the loss of each step and the time of its forward and backward."""

    def __init__(self, model: nn.Module, compute_loss: Callable[..., Tensor]) -> None:
        self.compute_loss = compute_loss
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, text: Tensor, following: Tensor) -> None:
        self.optimizer.zero_grad()
        start = time.perf_counter()
        loss = self.compute_loss(text, following)
        loss.backward()
        self.seconds.append(time.perf_counter() - start)
        self.optimizer.step()
        self.losses.append(loss.item())

    @property
    def steady_seconds(self) -> float:
        return statistics.median(self.seconds[1:])


def train_both(steps: int, console: Console) -> tuple[Training, Training]:
    torch.manual_seed(0)
    model = Transformer()
    clone = copy.deepcopy(model)
    eager, compiled = Training(model, model), Training(clone, torch.compile(clone, backend="foregrad"))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    console.print(f"Training a transformer of {parameters:,} parameters on Python's help text, eagerly and compiled.")
    # Drawn between steps only: a drawing thread would compete with the steps that are timed.
    with Progress(
        *Progress.get_default_columns()[:2], MofNCompleteColumn(), console=console, auto_refresh=False
    ) as bar:
        task = bar.add_task("compiling", total=steps)
        for index, batch in enumerate(batches(steps)):
            # Taking turns to go first spreads the machine's changing speed evenly.
            for training in (eager, compiled) if index % 2 else (compiled, eager):
                training.step(*batch)
            bar.update(task, advance=1, description=f"loss {compiled.losses[-1]:.3f}", refresh=True)
    return eager, compiled


def loss_chart(eager: list[float], compiled: list[float]) -> Text:
    """Both curves in one grid of characters. A loss that is not finite leaves a gap."""
    columns = min(CHART_COLUMNS, len(eager))
    steps = [round(column * (len(eager) - 1) / (columns - 1)) for column in range(columns)]
    finite = [curve[step] for curve in (eager, compiled) for step in steps if math.isfinite(curve[step])]
    top = max(finite, default=0.0)
    row_height = (top - min(finite, default=0.0)) / (CHART_ROWS - 1) or 1.0

    def is_in_row(loss: float, row: int) -> bool:
        return math.isfinite(loss) and round((top - loss) / row_height) == row

    # By whether eager, and whether the compiled run, passes through a cell.
    marks = {(True, True): ("*", "green"), (True, False): ("e", "blue"), (False, True): ("f", "magenta")}
    chart = Text("\n  loss\n")
    for row in range(CHART_ROWS):
        chart.append(f"{top - row * row_height:6.2f} |")
        for step in steps:
            chart.append(*marks.get((is_in_row(eager[step], row), is_in_row(compiled[step], row)), (" ", "")))
        chart.append("\n")
    chart.append(f"       +{'-' * columns}\n        steps 1 to {len(eager)}:  e eager   f foregrad   * both\n")
    return chart


def summary_table(eager: Training, compiled: Training) -> Table:
    table = Table("", box=None)
    table.add_column("eager", justify="right")
    table.add_column("foregrad", justify="right")
    both = (eager, compiled)
    table.add_row("first loss", *(f"{training.losses[0]:.5f}" for training in both))
    table.add_row("last loss", *(f"{training.losses[-1]:.5f}" for training in both))
    table.add_row("step time (forward and backward)", *(f"{training.steady_seconds * 1e3:.1f} ms" for training in both))
    table.add_row("speed", *(f"{eager.steady_seconds / training.steady_seconds:.2f}x" for training in both))
    table.add_row(
        "compile time (with Dynamo's)", "", f"{max(0.0, compiled.seconds[0] - compiled.steady_seconds):.1f} s"
    )
    return table


def run(steps: int) -> int:
    """Returns the exit status: 1 if the loss curves disagree."""
    console = Console(highlight=False, markup=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        eager, compiled = train_both(steps, console)
    console.print(loss_chart(eager.losses, compiled.losses))
    console.print(summary_table(eager, compiled), "")

    for warning in caught:
        if issubclass(warning.category, FallbackWarning):
            console.print("foregrad fell back to eager, so its figures are not those of compiled code.", style="yellow")
            console.print(str(warning.message), style="yellow")
        else:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)

    # torch's max keeps a NaN, which Python's may drop.
    difference = (torch.tensor(eager.losses) - torch.tensor(compiled.losses)).abs().max().item()
    agree = difference <= LOSS_TOLERANCE
    console.print(
        f"The loss curves {'agree' if agree else 'DISAGREE'}: "
        f"the largest difference is {difference:.1e} (allowed: {LOSS_TOLERANCE:.0e}).",
        style="bold green" if agree else "bold red",
    )
    return 0 if agree else 1
