"""Runs one suite, and puts its figures into words."""

import dataclasses
import importlib
import logging
import statistics
from collections.abc import Sequence
from typing import Any

from bench.harness import Figure, Options, Unavailable


def quantity(samples: Sequence[float], unit: str) -> str:
    """The median, and half the interquartile range as a share of it."""
    median = statistics.median(samples)
    if unit == "s":
        scales = ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))
        scale, name = next((pair for pair in scales if median >= 0.9995 * pair[0]), scales[-1])
        text = f"{median / scale:.3g} {name}"
    else:
        text = f"{median:,.0f} {unit}"
    if len(samples) > 2 and median:
        low, _, high = statistics.quantiles(samples, method="inclusive")
        text += f" ±{(high - low) / 2 / median:.0%}"
    return text


def describe(figure: Figure) -> str:
    text = f"  {figure.name}: {quantity(figure.ours, figure.unit)}"
    if figure.theirs:
        text += f" | {figure.peer}: {quantity(figure.theirs, figure.unit)}"
        text += f" | ratio {figure.score:.4g}"
    if figure.at_most is not None:
        text += f" | at most {figure.at_most:.4g}: {'met' if figure.met else 'MISSED'}"
    return text


def run_suite(suite: str, options: Options) -> list[dict[str, Any]]:
    logging.getLogger("armalloc").setLevel(logging.ERROR)  # some copy on purpose
    print(f"\n{suite}", flush=True)
    rows = []
    try:
        for figure in importlib.import_module(f"bench.{suite}").figures(options):
            print(describe(figure), flush=True)
            verdict = {"suite": suite, "score": figure.score, "met": figure.met}
            rows.append(dataclasses.asdict(figure) | verdict)
    except Unavailable as reason:
        print(f"  not run: {reason}", flush=True)
    return rows
