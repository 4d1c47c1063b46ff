"""Timing contenders fairly: in one process, in turns, after a warm-up."""

import statistics
import time

import torch


def median_seconds(contenders, rounds, pause=0.0):
    """Each contender's median time. Taking turns spreads any drift of the machine over all of them.

    `pause` lets one library's idle threads stop spinning before the next is timed.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            time.sleep(pause)
            start = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def report(work, seconds, limit=None):
    """One line: our time, each other time with its ratio to ours, and our share of the product limit."""
    ours = seconds["oodscope"]
    others = [f"{name} {t * 1e3:,.2f} ms ({t / ours:.2f}×)" for name, t in seconds.items() if name != "oodscope"]
    share = [] if limit is None else [f"products alone {limit * 1e3:,.2f} ms"]
    print(f"{work}: " + "; ".join([f"oodscope {ours * 1e3:,.2f} ms", *others, *share]), flush=True)
