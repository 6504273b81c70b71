"""Timing dnnjit and its peers in turns, on the CPU."""

import ctypes
import os
import statistics
import time

THREADS = len(os.sched_getaffinity(0))
TURNS = 7
TURN_SECONDS = 0.02
HOPELESS = 20  # a peer that is this many times as slow as the best gets one turn


def keep_freed_memory():
    """PyTorch allocates its results, and would otherwise pay for fresh pages at every call."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def wait_until_idle():
    """A library's threads spin for a while after its last call, which would rob the next one of a core."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def race(runners, turns=TURNS):
    """The median seconds of each runner, which take turns."""
    seconds = {name: [] for name in runners}
    for _ in range(turns):
        for name, run in runners.items():
            if name != "dnnjit" and seconds[name] and min(seconds[name]) > HOPELESS * min(map(min, seconds.values())):
                continue
            run()
            began = last = time.perf_counter()
            while last - began < TURN_SECONDS:
                run()
                seconds[name].append((now := time.perf_counter()) - last)
                last = now
            wait_until_idle()
    return {name: statistics.median(times) for name, times in seconds.items()}


def lead(seconds):
    """How many times as fast as the fastest peer dnnjit is."""
    return min(taken for name, taken in seconds.items() if name != "dnnjit") / seconds["dnnjit"]


def details(cases):
    names = list(dict.fromkeys(name for seconds in cases.values() for name in seconds))
    lines = [
        "| Case | " + " | ".join(f"{name}, ms" for name in names) + " | Ratio |",
        "|---|" + "--:|" * (len(names) + 1),
    ]
    for case, seconds in cases.items():
        times = (f"{seconds[name] * 1e3:.3f}" if name in seconds else "" for name in names)
        lines.append(f"| {case} | {' | '.join(times)} | {lead(seconds):.2f} |")
    return lines
