"""Seeds, saves and watches the random generators that users' code can reach."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ppa.pipeline.dependency_scan import DependencyScan

_HELD = "a generator that it holds"
_MONAI = "MONAI's global generator"
_SEED_STEP = 0x9E3779B9


def _state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    state = generator.get_state()
    return state.numpy() if hasattr(state, "numpy") else state


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif hasattr(generator, "manual_seed"):
        generator.set_state(sys.modules["torch"].from_numpy(state))
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed if hasattr(generator, "getstate") else seed % 2**32)


class RandomGenerators:
    """The global random generators of Python, NumPy, torch and MONAI, and any that `code` holds."""

    def __init__(self, code: object) -> None:
        found = DependencyScan(code, contents=False).generators
        held = [getattr(it, "bit_generator", it) for it in found]
        self._named: list[tuple[str, Any]] = [
            ("Python's global generator", random),
            ("NumPy's global generator", np.random),
        ]
        if torch := sys.modules.get("torch"):
            self._named.append(("torch's global generator", torch.default_generator))
        monai = sys.modules.get("monai.transforms.transform")
        self._monai = monai and monai.Randomizable.R
        """What MONAI's transforms share until they are seeded. It moves no other one's seed."""
        self._named += [(_MONAI, self._monai)] if self._monai else []
        seedable = (it for it in held if not isinstance(it, random.SystemRandom))
        self._named += [(_HELD, generator) for generator in seedable]

    def seed(self, seed: int) -> None:
        # Each gets another seed, since three of them are one algorithm and would draw alike.
        numbered = (it for name, it in self._named if name != _MONAI)
        for number, generator in enumerate(numbered):
            _seed(generator, seed + number * _SEED_STEP)
        if self._monai:
            _seed(self._monai, seed - _SEED_STEP)

    def states(self, held_only: bool = False) -> list[Any]:
        return [_state(it) for name, it in self._named if name == _HELD or not held_only]

    def restore(self, states: list[Any]) -> None:
        """Set the states that `states()` gave, of all generators or of the held ones."""
        for (_, generator), state in zip(reversed(self._named), reversed(states), strict=False):
            _set_state(generator, state)

    def snapshot(self) -> list[bytes]:
        return [pickle.dumps(_state(generator)) for _, generator in self._named]

    def drawn_from(self, before: list[bytes]) -> str | None:
        """The name of a generator that has changed since the snapshot `before`, if any has."""
        pairs = zip(self._named, before, self.snapshot(), strict=True)
        return next((name for (name, _), old, new in pairs if old != new), None)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts the generators' states back at the end of the block."""
        states = self.states()
        try:
            yield
        finally:
            self.restore(states)
