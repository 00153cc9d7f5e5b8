"""The plot of error by depth, as inline SVG."""

import math
from html import escape

from normopt.verification.verdict import SiteCheck

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 860, 280, 56, 36, 12
_LEGEND = {"same": "matches", "rescaled": "matches up to a folded scale", "differs": "differs"}


def error_by_depth(sites: list[SiteCheck]) -> str:
    """One dot for each module call, on a logarithmic scale, under the line of its tolerance."""
    values = [value for site in sites for value in (site.error, site.tolerance) if 0 < value < math.inf] or [1.0]
    high = math.floor(math.log10(max(values))) + 1
    low = max(math.floor(math.log10(min(values))), high - 10)

    def x(index: int) -> str:
        return f"{_LEFT + (index + 0.5) / len(sites) * (_WIDTH - _LEFT - _MARGIN):.1f}"

    def y(value: float) -> str:
        level = min(max(math.log10(value) if value > 0 else low, low), high)
        return f"{_MARGIN + (high - level) / (high - low) * (_HEIGHT - _BOTTOM - _MARGIN):.1f}"

    parts = []
    for power in range(low, high + 1):
        level = y(10.0**power)
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH - _MARGIN}" y1="{level}" y2="{level}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{level}" dy="4" text-anchor="end">1e{power}</text>')
    limit = " ".join(f"{x(i)},{y(site.tolerance)}" for i, site in enumerate(sites) if site.status != "rescaled")
    parts.append(f'<polyline class="limit" points="{limit}"/>')
    for i, site in enumerate(sites):
        kind = "same" if site.status == "moved" else site.status
        label = f"{escape(site.module)}: {site.error:.1e}"
        parts.append(f'<circle class="{kind}" cx="{x(i)}" cy="{y(site.error)}" r="3"><title>{label}</title></circle>')
    for position, anchor, text in ((_LEFT, "start", sites[0].module), (_WIDTH - _MARGIN, "end", sites[-1].module)):
        parts.append(f'<text x="{position}" y="{_HEIGHT - 12}" text-anchor="{anchor}">{escape(text[-40:])}</text>')
    legend = " ".join(f'<span class="{kind}">●</span>&nbsp;{text}' for kind, text in _LEGEND.items())
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by depth">{"".join(parts)}</svg>'
        f'<p class="note">{len(sites)} module calls in the order they run; point at one for its name. '
        f"{legend}; the dashed line is the tolerance.</p>"
    )
