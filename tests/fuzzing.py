"""A seeded search among inputs that are almost right. FUZZ_ROUNDS makes it longer."""

import math
import os
import random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
NUMBERS = [-1, 0, 1, 2, 3, 4, 8, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, 2**63, 2**64, 0.5, math.nan]


def search(attempt):
    """`attempt` takes a source of random choices, and returns whether its input was accepted.

    Both outcomes must turn up, or the search has tested little.
    """
    outcomes = set()
    for seed in range(ROUNDS):
        try:
            outcomes.add(attempt(random.Random(seed)))
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
    assert outcomes == {False, True}


def damaged(source, data):
    """The bytes with a few changed, filled, lost or repeated, or cut short."""
    changed = bytearray(data)
    for _ in range(source.choice([1, 1, 1, 2, 3])):
        if not changed:
            break
        at, length = source.randrange(len(changed)), source.choice([1, 2, 4, 8])
        run, how = changed[at : at + length], source.random()
        if how < 0.7:
            flipped = changed[at] ^ 1 << source.randrange(8)
            changed[at] = source.choice([0, 127, 128, 255, flipped, source.randrange(256), source.choice(data)])
        elif how < 0.95:
            changed[at : at + length] = source.choice([bytes(len(run)), b"\xff" * len(run), b"", run * 2])
        else:
            del changed[at:]
    return bytes(changed)


def scratched(source, data):
    """Most often the same bytes, and otherwise one of them changed."""
    changed = bytearray(data)
    if data and source.random() < 0.3:
        changed[source.randrange(len(data))] = source.choice([0, 1, 2, 3, 4, 127, 128, 255])
    return bytes(changed)
