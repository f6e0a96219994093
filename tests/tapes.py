"""A tape of what passed the seam, which can be played again on other tensors."""

import microtorch as mt
from microtorch.core.seam import Transform


class Diverged(Exception):
    """A primitive that inspects values gave another answer, so the program might have gone another way."""


def parts(result):
    return result if isinstance(result, tuple) else (result,)


def as_now(values):
    """A tensor may be given another array later, as `unsqueeze_` gives it."""
    return [x.data if isinstance(x, mt.Tensor) else x for x in values]


class Tape:
    """A tensor is known by its array. Each call is checked against what its primitive declares."""

    def __init__(self):
        self.calls = []

    def note(self, primitive, *arguments):
        tensors = [x for x in arguments if isinstance(x, mt.Tensor) and x.layout is mt.strided]
        before, seed = [x._array.tobytes() for x in tensors], mt.get_rng_state()._array.tobytes()
        result, written = primitive(*arguments), primitive.written(arguments)
        for x, old in zip(tensors, before):
            assert x._array.tobytes() == old or any(x._array is y._array for y in written), f"{primitive} writes"
        assert primitive.draws or mt.get_rng_state()._array.tobytes() == seed, f"{primitive} draws"
        self.calls.append((primitive, as_now(arguments), as_now(parts(result))))
        return result

    def replay(self, pairs):
        """Make the calls again, with the second of each pair for the first. Return what gives any tensor's twin."""
        twins = {id(old._array): new for old, new in pairs}

        def twin(x):
            return twins[id(x._array)] if isinstance(x, mt.Tensor) else x

        with mt.no_grad():
            for primitive, arguments, results in self.calls:
                for old, new in zip(results, parts(primitive(*map(twin, arguments))), strict=True):
                    if isinstance(old, mt.Tensor):
                        twins[id(old._array)], old, new = new, old.shape, new.shape
                    if not primitive.creates and repr(old) != repr(new):
                        assert primitive.inspects, f"{primitive} inspects"
                        raise Diverged
        return twin

    def keys(self):
        return [primitive.key for primitive, _, _ in self.calls]


def watched(function):
    tape = Tape()
    with Transform({}, tape.note):
        tape.result = function()
    return tape
