"""Measurement of time, peak memory and relative error, and Markdown table output."""

import ctypes
import gc
import threading
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil


@dataclass
class Measurement:
    result: Any
    seconds: float
    memory_mib: float


def measure_call(function, budget_seconds=2.0):
    """Call `function` up to five times, stopping once `budget_seconds` have been spent.

    Return the first call's result, the minimum wall time, and the first call's peak increase in
    resident memory, sampled every 5 ms.
    """
    gc.collect()
    # Release freed pages to the operating system, or their reuse would not increase the RSS.
    ctypes.CDLL(None).malloc_trim(0)
    process, finished = psutil.Process(), threading.Event()
    rss_samples = [process.memory_info().rss]

    def sample_memory():
        while not finished.wait(0.005):
            rss_samples.append(process.memory_info().rss)

    sampler_thread = threading.Thread(target=sample_memory)
    sampler_thread.start()
    try:
        result, seconds = _time_call(function)
        rss_samples.append(process.memory_info().rss)
    finally:
        finished.set()
        sampler_thread.join()
    durations = [seconds]
    while len(durations) < 5 and sum(durations) < budget_seconds:
        durations.append(_time_call(function)[1])
    return Measurement(result, min(durations), (max(rss_samples) - rss_samples[0]) / 2**20)


def _time_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def compute_relative_error(estimate, expected):
    return float(np.linalg.norm(estimate - expected) / np.linalg.norm(expected))


def print_header(*column_names):
    print_row(*column_names)
    print("|" + "---|" * len(column_names))


def format_cell(cell):
    if not isinstance(cell, float):
        return str(cell)
    if abs(cell) >= 100:
        return f"{cell:,.0f}"
    return f"{cell:.3g}" if abs(cell) >= 0.1 else f"{cell:.2g}"


def print_row(*cells):
    print("| " + " | ".join(map(format_cell, cells)) + " |", flush=True)
