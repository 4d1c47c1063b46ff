"""Seeded damage to files, and the rule that every reader must meet: a clear error or a sound result.

FUZZ=50 in the environment tries fifty times as many cases.
"""

import contextlib
import copy
import math
import os
import random
import resource
import signal
import traceback

import psutil
import torch

from oodscope import OodscopeError

EFFORT = int(os.environ.get("FUZZ", "1"))
MOST_CPU_SECONDS, MOST_BYTES = 20, 4 * 2**30
ODD_VALUES = [None, True, -1, 0, 3, 0.5, 10**9, 10**400, math.nan, math.inf, "", "x", [], [0], ["x"], {}, {"x": 1}]
ODD_BYTES = [b'"', b",", b";", b"\n", b"\r", b"\t", b"\0", b"\xff", b"[", b"{", b"=", b"-", b".", b"e999", b"9" * 5000]
ODD_BYTES += [b"nan", b"null", b"true", b"\\ud800", b"\\u0000", b"~x/", b"[" * 3000, "²٣".encode(), b"\xff\xff\xff\x7f"]
TENSOR_CHANGES = {
    "NaN": lambda t: t * math.nan,
    "infinite": lambda t: t + math.inf,
    "zero": lambda t: t * 0,
    "negative": lambda t: -1 - t,
    "huge": lambda t: t + 10**9,
    "empty": lambda t: torch.atleast_1d(t)[:0],
    "shorter": lambda t: torch.atleast_1d(t)[1:],
    "narrower": lambda t: torch.atleast_1d(t)[..., 1:],
    "one number": lambda t: t.sum().to(t.dtype),
    "another axis": lambda t: t[..., None],
    "other type": lambda t: t.long() if t.is_floating_point() else t.float(),
    "bool": lambda t: t.bool(),
    "bfloat16": lambda t: t.bfloat16(),
    "complex": lambda t: t.to(torch.complex64),
}


def damaged_bytes(whole, count):
    """Copies that are cut short, or have a few bytes flipped, added, dropped or repeated."""
    for seed in range(count * EFFORT):
        chance, changed = random.Random(seed), whole
        for _ in range(chance.choice([1, 1, 2, 4])):
            start = chance.randrange(len(changed) + 1)
            head, tail, odd = changed[:start], changed[start:], chance.choice(ODD_BYTES)
            flipped = bytes(byte ^ 1 << chance.randrange(8) for byte in tail[:1]) + tail[1:]
            span = chance.randrange(1, 20)
            tails = [
                b"",
                flipped,
                flipped,
                odd + tail,
                odd + tail,
                odd + tail[len(odd) :],
                tail[span:],
                tail[:span] + tail,
            ]
            changed = head + chance.choice(tails)
        yield f"seed {seed}", changed


def changed_json(content):
    """Every copy with one part, at any depth, replaced by an odd value or left out."""
    for path in _paths(content):
        for value in [*ODD_VALUES, ...]:
            yield f"{path} = {value!r:.20}", lambda path=path, value=value: _replaced(content, path, value)


def changed_files(content, tensors, count):
    """A sample of the ways to change one part of a saved file's JSON, or one of its tensors."""
    cases = [(name, lambda make=make: (make(), tensors)) for name, make in changed_json(content)]
    for key, tensor in tensors.items():
        cases.append((f"no {key}", lambda key=key: (content, {k: t for k, t in tensors.items() if k != key})))
        for name, change in TENSOR_CHANGES.items():
            cases.append((f"{key} {name}", lambda k=key, t=tensor, f=change: (content, tensors | {k: f(t)})))
    return ((name, make()) for name, make in sample(cases, count))


def sample(cases, count):
    cases = list(cases)
    return random.Random(0).sample(cases, min(len(cases), count * EFFORT))


def assert_clear_errors(cases, attempt):
    """`attempt` may raise an OodscopeError on each case, but no other error, and must not hang or hoard memory."""
    faults, refused = {}, 0
    for name, case in cases:
        try:
            with _limits():
                attempt(case)
        except OodscopeError as error:
            refused += 1
            if isinstance(error.__cause__, MemoryError) or "allocate" in str(error):
                faults.setdefault("memory", []).append(f"{name}: {error}")
        except (Exception, _Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((each for each in reversed(frames) if "/oodscope/" in each.filename), frames[-1])
            faults.setdefault(f"{frame.filename}:{frame.lineno}", []).append(f"{name}: {error!r:.150}")
    assert not faults, "\n".join(f"{place}, {len(found)} times, as with {found[0]}" for place, found in faults.items())
    assert refused, "no case was refused, so the damage misses the reader"


class _Hang(BaseException):
    """Which no reader's `except Exception` hides."""


@contextlib.contextmanager
def _limits():
    def stop(*_):
        raise _Hang

    handler, memory = signal.signal(signal.SIGPROF, stop), resource.getrlimit(resource.RLIMIT_AS)
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MOST_BYTES, memory[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, memory)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def _paths(value, path=()):
    parts = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    for key, part in parts:
        yield (*path, key)
        yield from _paths(part, (*path, key))


def _replaced(content, path, value):
    parent = content = copy.deepcopy(content)
    for key in path[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return content
