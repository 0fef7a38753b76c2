"""Scores a model under assignments: each once, stored, shared among ranks, and without a trace."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from approx_linear._version import __version__
from approx_linear.analysis.ranks import Ranks
from approx_linear.analysis.recovery import undo_recovery
from approx_linear.arithmetic import Arithmetic
from approx_linear.arithmetic.state import write_fields
from approx_linear.models.assignment import Assignment
from approx_linear.models.batches import device_of, unwrap
from approx_linear.models.conversion import convert
from approx_linear.models.progress import progress
from approx_linear.models.sites import product_names, products
from approx_linear.models.snapshot import Snapshot, restored
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import Circuit
from approx_linear.study.candidates import Candidate
from approx_linear.study.identity import Identity, digest, unchanged
from approx_linear.study.store import Store
from approx_linear.toolchain import cache

T = TypeVar("T")
Evaluate: TypeAlias = Callable[[Any], Any]
StorePath: TypeAlias = str | os.PathLike[str] | bool
Trial: TypeAlias = Mapping[str, Candidate]
"""Fitted candidates by the full name of a product. The products that are not named run in float."""

_PREPARING_THREADS = 4


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of every study that say how to run it."""

    store: StorePath
    data: str | None
    progress: bool
    distributed: bool

    def __post_init__(self) -> None:
        if not isinstance(self.store, str | os.PathLike | bool | None):
            raise TypeError(f"store is {self.store!r}; pass a file, True for the cache, or False")
        if not isinstance(self.data, str | None):
            raise TypeError(
                f"data is a {type(self.data).__name__}; pass a name for the data that evaluate "
                "reads, such as 'imagenet-val-v2'"
            )


@contextmanager
def scoring(model: nn.Module, evaluate: Evaluate, settings: Settings) -> Iterator["Scorer"]:
    """Scores the float model, and puts the model back as it was however the block ends."""
    if not callable(evaluate):
        raise TypeError(
            f"evaluate is a {type(evaluate).__name__}; pass a function from a model to its score"
        )
    unwrap(model)
    with restored(model, parameters=True) as snapshot:
        yield Scorer(model, evaluate, settings, snapshot)


class Scorer:
    def __init__(
        self, model: nn.Module, evaluate: Evaluate, settings: Settings, snapshot: Snapshot
    ) -> None:
        self._model, self._evaluate, self._snapshot = model, evaluate, snapshot
        self._settings, self._ranks = settings, Ranks(settings.distributed)
        self._names = product_names(model)
        self._store: Store | None = None
        self._scores: dict[str, float] = {}

        starts = self._ranks.gather(self._start)
        self.float_score, self._context = starts[0]
        if not all(math.isclose(score, self.float_score, rel_tol=1e-4) for score, _ in starts):
            raise ValueError(
                f"the ranks score the float model {[score for score, _ in starts]}; they share "
                "the multipliers, so give each the same model and all of the data"
            )
        for stored in self._ranks.gather(self._open_store):
            self._scores |= stored

    def assignment(self, values: Mapping[str, Arithmetic | Multiplier | None]) -> Assignment:
        """The values, and None for every other product."""
        return Assignment({name: values.get(name) for name in self._names})

    def scores(self, trials: Sequence[Trial], label: str = "") -> list[float]:
        """Under torch.distributed, all ranks must ask for the same trials.

        With a label, it shows their progress.
        """
        keys = [self._key(trial) for trial in trials]
        missing = {k: trial for k, trial in zip(keys, trials, strict=True) if k not in self._scores}
        share = dict(list(missing.items())[self._ranks.own :: self._ranks.count])
        for scores in self._ranks.gather(lambda: self._work(share, label)):
            self._scores |= scores
        if any(key not in self._scores for key in keys):
            raise ValueError("the ranks were given different multipliers; pass the same to each")
        return [self._scores[key] for key in keys]

    def progress(self, items: Iterable[T], label: str) -> Iterator[T]:
        return progress(items, label, show=self._settings.progress and bool(label))

    def _start(self) -> tuple[float, str]:
        """The float score, and a digest of all that a score depends on but the arithmetic."""
        if not self._settings.store:
            return self._score_float(), ""
        # One arithmetic everywhere hides those that the model came with, and keeps all else.
        self._convert(dict.fromkeys(self._names, Arithmetic("exact_int8")))
        root = unwrap(self._model)
        model = Identity().outline(root)
        self._snapshot.restore()

        known = {"the model": self._model, "the unwrapped model": root}
        identity = Identity(known, variables=self._settings.data is None)
        before = identity.outline(self._evaluate)
        score = self._score_float()
        evaluate = unchanged(before, identity.outline(self._evaluate))
        device = device_of(root)
        kind = device and device.type
        mode = kind and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        platform = __version__, torch.__version__, kind, mode
        # The float score is a witness of whatever else evaluate reads, such as files.
        return score, digest(platform, model, evaluate, self._settings.data, f"{score:.6g}")

    def _score_float(self) -> float:
        score = self._score({})
        if not math.isfinite(score):
            raise ValueError(f"evaluate gives the float model {score}; return a finite score")
        return score

    def _open_store(self) -> dict[str, float]:
        path = self._settings.store
        if not path:
            return {}
        if isinstance(path, bool):
            path = cache.folder() / "scores" / f"{self._context}.jsonl"
        self._store = Store(Path(path).expanduser())
        return self._store.read()

    def _key(self, trial: Trial) -> str:
        layers = sorted((name, _fingerprint(a)) for name, a in arithmetics_of(trial).items())
        return digest(self._context, layers)

    def _work(self, trials: Mapping[str, Trial], label: str) -> dict[str, float]:
        """Factoring a table releases the GIL, so threads do that for the trials to come."""
        circuits = {circuit: None for trial in trials.values() for circuit in _circuits(trial)}
        pool = ThreadPoolExecutor(_PREPARING_THREADS, "approx_linear-prepare")
        scores = {}
        try:
            ready = {circuit: pool.submit(getattr, circuit, "prepared") for circuit in circuits}
            for key, trial in self.progress(trials.items(), label):
                for circuit in _circuits(trial):
                    ready[circuit].result()
                scores[key] = self._score(trial)
                if self._store is not None:
                    self._store.add(key, scores[key])
        finally:
            pool.shutdown(cancel_futures=True)
        return scores

    def _convert(self, arithmetics: Mapping[str, Arithmetic]) -> None:
        # What `recover` fitted would favour the one multiplier that it was fitted to.
        undo_recovery(self._model)
        with warnings.catch_warnings():  # The study has warned once of what cannot be converted.
            warnings.simplefilter("ignore")
            # A gradient table or a forced kernel may suit only the multiplier that it came with.
            convert(self._model, self.assignment(arithmetics), gradient=None, kernel=None)

    def _score(self, trial: Trial) -> float:
        try:
            self._convert(arithmetics_of(trial))
            self._model.eval()
            for layer in products(self._model).values():
                layer.freeze()
            with _same_random_numbers(device_of(self._model)), torch.no_grad():
                return _as_score(self._evaluate(self._model))
        finally:
            self._snapshot.restore()


def arithmetics_of(trial: Trial) -> dict[str, Arithmetic]:
    return {layer: candidate.arithmetics[layer] for layer, candidate in trial.items()}


def _circuits(trial: Trial) -> list[Circuit]:
    return [a.effective_multiplier._circuit for a in arithmetics_of(trial).values()]


def _fingerprint(arithmetic: Arithmetic) -> str:
    """Of the multiplier's products and every other field. Names and costs change no score."""
    products = arithmetic.effective_multiplier._circuit.fingerprint
    fields, tensors = write_fields(arithmetic)
    numbers = {key: tensor.numpy().tobytes() for key, tensor in tensors.items()}
    return digest(products, fields, numbers) if fields else products


@contextmanager
def _same_random_numbers(device: torch.device | None) -> Iterator[None]:
    """So that every trial draws the same batches, whichever came before it."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            generator.manual_seed(0)
        yield


def _as_score(value: Any) -> float:
    try:
        return float(value.__float__())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        raise TypeError(f"evaluate returned {value!r:.80}; return one number") from None
