"""Draw the time of each job over its floor, from the JSON of `scaffolding bench --compare floor`, as SVG on stdout."""

import argparse
import json
from html import escape
from pathlib import Path

LEFT, UNIT, ROW = 130, 110, 26  # In pixels: the margin for labels, the floor's bar, and the height of a row.
COLOURS = {"floor": "#8a94a3", "ours": "#2f6fde", "unshared": "#e0a030"}
LEGEND = {"floor": "the floor", "ours": "Scaffolding", "unshared": "with shared-prefix attention off"}


def chart(reports: list[dict]) -> str:
    jobs = [
        (report["model"], job) for report in reports for job in report["measurements"] if job["compared"].get("floor")
    ]
    shapes = []
    for row, (model, job) in enumerate(jobs):
        y, floor = 36 + row * ROW, job["compared"]["floor"]
        times = {"unshared": job["compared"].get("unshared"), "ours": job["seconds"], "floor": floor}
        ratios = {name: seconds / floor for name, seconds in times.items() if seconds}
        label = escape(f"{model.removeprefix('random ')} {job['workload']}")
        shapes.append(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{label}</text>')
        for name, ratio in ratios.items():
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="18" fill="{COLOURS[name]}"/>')
        figures = f"{ratios['ours']:.2f}" + (f" ({ratios['unshared']:.2f})" if "unshared" in ratios else "")
        shapes.append(f'<text x="{LEFT + max(ratios.values()) * UNIT + 6:.0f}" y="{y + 14}">{figures}</text>')
    drawn = {"ours"}.union(*(job["compared"] for _, job in jobs))
    for place, (name, text) in enumerate(item for item in LEGEND.items() if item[0] in drawn):
        x = LEFT + 110 * place
        shapes.append(f'<rect x="{x}" y="10" width="12" height="12" fill="{COLOURS[name]}"/>')
        shapes.append(f'<text x="{x + 17}" y="21">{text}</text>')
    size = f'width="680" height="{46 + len(jobs) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    print(chart([json.loads(path.read_text()) for path in parser.parse_args().reports]))
