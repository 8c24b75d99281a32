"""Draws each compiler's speed against eager's."""

from report import Results

COLOURS = {"inductor": "#9aa5b1", "inductor-max-autotune": "#616e7c", "foregrad": "#d9480f"}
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
    size = f'width="{LEFT + WIDTH + 50}" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
