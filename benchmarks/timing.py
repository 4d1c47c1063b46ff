"""Timing contenders fairly: in one process, in turns, after a warm-up."""

import argparse
import math
import os
import statistics
import time
from functools import cache

import torch

PAUSE = 0.1


def now():
    """With OMP_NUM_THREADS=1 and no GPU this is CPU time, which other programs on the machine hardly disturb."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time() + sum(os.times()[2:4])
    return time.perf_counter()


def median_seconds(contenders, rounds=None, pause=0.0):
    """Each contender's median time. Taking turns spreads any drift of the machine over all of them.

    Without `rounds` there are as many as fit in half a second, but at least one; work of over 3 s is timed cold.
    `pause` lets one library's idle threads stop spinning before the next is timed.
    """

    def one_round():
        seconds = []
        for work in contenders.values():
            if pause:
                time.sleep(pause)
            start = now()
            work()
            seconds.append(now() - start)
        return seconds

    first = one_round()
    if rounds is None:
        rounds = 0 if sum(first) > 3 else min(200, math.ceil(0.5 / (sum(first) + pause * len(first))))
    times = zip(*[one_round() for _ in range(rounds)] or [first], strict=True)
    return {name: statistics.median(seconds) for name, seconds in zip(contenders, times, strict=True)}


def product_seconds(multiplications, device):
    """How long that many multiplications take at the rate of this machine's best large float32 product."""
    return multiplications * _seconds_a_multiplication(device)


@cache
def _seconds_a_multiplication(device):
    side = 2048 if device == "cpu" else 8192
    left, right = torch.randn(2, side, side, device=device)
    contenders = {"torch": lambda: left @ right}
    if device == "cpu":
        contenders["numpy"] = lambda: left.numpy() @ right.numpy()
    return min(median_seconds(contenders, 3, PAUSE).values()) / side**3


def report(work, seconds, limit=None):
    """One line: our time, each other time with its ratio to ours, and our share of the product limit."""
    ours = seconds["oodscope"]
    others = [f"{name} {t * 1e3:,.2f} ms ({t / ours:.2f}×)" for name, t in seconds.items() if name != "oodscope"]
    share = [] if limit is None else [f"products alone {limit * 1e3:,.2f} ms"]
    print(f"{work}: " + "; ".join([f"oodscope {ours * 1e3:,.2f} ms", *others, *share]), flush=True)


def run_cases(description, cases):
    """The command line of a benchmark: each case is a function of the device."""
    by_name = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(by_name)}")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(by_name):
        parser.error(f"no such case: {' '.join(unknown)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, on {arguments.device}")
    for name in arguments.names or by_name:
        by_name[name](arguments.device)
