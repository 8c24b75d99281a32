"""The benchmarks' charts, as SVG."""

import itertools

from harness import Result
from report import Results

COLOURS = {"inductor": "#9aa5b1", "inductor-max-autotune": "#616e7c", "foregrad": "#d9480f"}
OTHER_COLOURS = {"uncompiled": "#1f2933", "checkpointing": "#1971c2"}
LEFT, WIDTH, BAR, GAP = 90, 480, 14, 10


def speed_against_eager(results: Results) -> str:
    speeds = {
        workload: {name: eager.step_ms / own[name].step_ms for name in COLOURS if name in own and own[name].step_ms}
        for workload, own in results.items()
        if (eager := own.get("eager")) and eager.step_ms
    }
    scale = WIDTH / max((speed for own in speeds.values() for speed in own.values()), default=1)
    names = dict.fromkeys(name for own in speeds.values() for name in own)
    parts, y = ['<text x="10" y="20">Steps per second, as a multiple of eager PyTorch</text>'], 52
    for place, name in enumerate(names):
        parts.append(f'<text x="{LEFT + 110 * place}" y="40" fill="{COLOURS[name]}">■ {name}</text>')
    for workload, own in speeds.items():
        parts.append(f'<text x="{LEFT - 8}" y="{y + BAR * len(own) / 2 + 4}" text-anchor="end">{workload}</text>')
        for name, speed in own.items():
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{speed * scale:.0f}" height="{BAR - 2}" fill="{COLOURS[name]}"/>'
            )
            parts.append(f'<text x="{LEFT + speed * scale + 5:.0f}" y="{y + BAR - 3}">{speed:.2f}</text>')
            y += BAR
        y += GAP
    return _drawing(parts, LEFT + WIDTH + 50, y)


def time_against_peak(results: dict[str, Result]) -> str:
    """One line for each backend, through its budgets."""
    series: dict[str, list[tuple[float, float]]] = {}
    for name, own in results.items():
        if own.peak_mib and own.step_ms:
            series.setdefault(name.partition("@")[0], []).append((own.peak_mib, own.step_ms / 1e3))
    most_mib, most_seconds = (1.1 * max(axis) for axis in zip(*itertools.chain(*series.values()), strict=True))
    top, bottom = 50, 330

    def at(mib: float, seconds: float) -> tuple[int, int]:
        return round(LEFT + WIDTH * mib / most_mib), round(bottom - (bottom - top) * seconds / most_seconds)

    parts = ['<text x="10" y="20">Seconds per step, against the peak in MiB. Lower and further left is better</text>']
    for mib in range(0, int(most_mib), 200):
        parts.append(f'<text x="{at(mib, 0)[0]}" y="{bottom + 16}" text-anchor="middle">{mib}</text>')
    for seconds in range(int(most_seconds) + 1):
        parts.append(f'<path d="M{LEFT} {at(0, seconds)[1]}h{WIDTH}" stroke="#e4e7eb"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{at(0, seconds)[1] + 4}" text-anchor="end">{seconds}</text>')
    for place, (name, points) in enumerate(series.items()):
        colour, spots = (COLOURS | OTHER_COLOURS)[name], [at(*point) for point in points]
        parts.append(f'<text x="{LEFT + 120 * place}" y="40" fill="{colour}">● {name}</text>')
        line = " ".join(f"{x} {y}" for x, y in spots)
        parts.append(f'<path d="M{line}" stroke="{colour}" fill="none"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in spots]
    return _drawing(parts, LEFT + WIDTH + 50, bottom + 30)


def _drawing(parts: list[str], width: int, height: int) -> str:
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
