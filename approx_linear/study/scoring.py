"""Scores a model under assignments: each once, stored, and shared among ranks."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch

from approx_linear.analysis.ranks import Ranks
from approx_linear.arithmetic import Arithmetic
from approx_linear.models.assignment import Assignment
from approx_linear.models.batches import device_of
from approx_linear.models.fusion import Fusion
from approx_linear.models.progress import progress
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import Circuit
from approx_linear.nn.ranks import sharded_modules
from approx_linear.study.baselines import users_level
from approx_linear.study.candidates import Candidate
from approx_linear.study.keys import ArithmeticKeys, digest
from approx_linear.study.ledger import Ledger
from approx_linear.study.stage import Stage

T = TypeVar("T")
Evaluate: TypeAlias = Callable[[Any], Any]
StorePath: TypeAlias = str | os.PathLike[str] | bool
Trial: TypeAlias = Mapping[str, Candidate]
"""Fitted candidates by the full name of a product. The products that are not named run in float."""

_PREPARING_THREADS = 4


@dataclass(frozen=True)
class Settings:
    """The arguments of every study that say how to score."""

    study: str
    """Its kind. Without `data`, a study resumes only another of its kind."""
    evaluate: Evaluate
    store: StorePath
    data: str | None
    progress: bool
    distributed: bool
    fuse: bool = False

    def __post_init__(self) -> None:
        if not callable(self.evaluate):
            raise TypeError(
                f"evaluate is a {type(self.evaluate).__name__}; pass a function from a model to "
                "its score"
            )
        if not isinstance(self.store, str | os.PathLike | bool | None):
            raise TypeError(f"store is {self.store!r}; pass a file, True for the cache, or False")
        if not isinstance(self.data, str | None):
            raise TypeError(
                f"data is a {type(self.data).__name__}; pass a name for the data that evaluate "
                "reads, such as 'imagenet-val-v2'"
            )


class Scorer:
    """It begins by scoring the float model."""

    def __init__(self, stage: Stage, settings: Settings) -> None:
        self._stage, self._settings = stage, settings
        self._ranks, self._keys = Ranks(settings.distributed), ArithmeticKeys()
        self._scores: dict[str, float] = {}
        self._is_joint = bool(sharded_modules(stage.model))
        """Whether the model runs only if all ranks run it, so that they cannot share out trials."""
        self._fusion = Fusion(stage.model) if settings.fuse else None
        self._has_fused, self._complaint = False, ""

        starts = self._ranks.gather(self._start)
        self.float_score, context = starts[0]
        if self._is_joint:  # Each rank knows only its shard of the weights.
            context = digest([each for _, each in starts])
        if not all(math.isclose(score, self.float_score, rel_tol=1e-4) for score, _ in starts):
            raise ValueError(
                f"the ranks score the float model {[score for score, _ in starts]}; they share "
                "the multipliers, so give each the same model and all of the data"
            )
        store = settings.store
        path = None if isinstance(store, bool | None) else Path(store).expanduser()
        self._ledger = Ledger(path, context, self._ranks) if store else None

    def assignment(self, values: Mapping[str, Arithmetic | Multiplier | None]) -> Assignment:
        """The values, and None for every other product."""
        return Assignment({name: values.get(name) for name in self._stage.names})

    def scores(self, trials: Sequence[Trial], label: str = "") -> list[float]:
        """Under torch.distributed, all ranks must ask for the same trials.

        With a label, it shows their progress.
        """
        keys = [self._keys(arithmetics_of(trial)) for trial in trials]
        if len(set(self._ranks.gather(lambda: digest(keys)))) > 1:
            raise ValueError("the ranks were given different multipliers; pass the same to each")
        missing = {k: trial for k, trial in zip(keys, trials, strict=True) if k not in self._scores}
        if self._ledger is not None:
            self._scores |= self._ledger.recall(
                missing, self.float_score, lambda key: self._score_once(missing[key])
            )
        left = [(key, trial) for key, trial in missing.items() if key not in self._scores]
        share = dict(left if self._is_joint else left[self._ranks.own :: self._ranks.count])
        for scores in self._ranks.gather(lambda: self._work(share, label)):
            self._scores |= scores
        return [self._scores[key] for key in keys]

    def finish(self) -> None:
        """Nothing says that a later study reads the same data, unless that has a name."""
        if self._complaint and not self._has_fused:
            warnings.warn(self._complaint, stacklevel=users_level())
        if self._ledger is not None and self._settings.data is None:
            ledger = self._ledger
            self._ranks.gather(lambda: ledger.withdraw(self._scores))

    def progress(self, items: Iterable[T], label: str) -> Iterator[T]:
        return progress(items, label, show=self._settings.progress and bool(label))

    def _start(self) -> tuple[float, str]:
        """The float score, and a digest of all that is known of a score but the arithmetic."""
        settings = self._settings
        model = self._stage.key() if settings.store else None
        score = self._score({})
        if not math.isfinite(score):
            raise ValueError(f"evaluate gives the float model {score}; return a finite score")
        study = settings.study if settings.data is None else None
        return score, digest(model, study, settings.data, f"{score:.6g}", settings.fuse)

    def _score_once(self, trial: Trial) -> float:
        """On the first rank, for all of them."""
        is_idle = self._ranks.own and not self._is_joint
        return self._ranks.gather(lambda: math.nan if is_idle else self._score(trial))[0]

    def _work(self, trials: Mapping[str, Trial], label: str) -> dict[str, float]:
        """Factoring a table releases the GIL, so threads do that for the trials to come."""
        needs = {key: _unprepared(trial) for key, trial in trials.items()}
        circuits = dict.fromkeys(circuit for each in needs.values() for circuit in each)
        pool = ThreadPoolExecutor(_PREPARING_THREADS, "approx_linear-prepare")
        scores = {}
        try:
            ready = {circuit: pool.submit(getattr, circuit, "prepared") for circuit in circuits}
            for key, trial in self.progress(trials.items(), label):
                for circuit in needs[key]:
                    ready[circuit].result()
                scores[key] = self._score(trial)
                if self._ledger is not None:
                    self._ledger.add(key, scores[key])
        finally:
            pool.shutdown(cancel_futures=True)
        return scores

    def _score(self, trial: Trial) -> float:
        score, has_missed = self._stage.run(arithmetics_of(trial), self._evaluate)
        if (fusion := self._fusion) is not None and trial and not self._has_fused:
            self._has_fused, self._complaint = bool(fusion.fused_layers()), fusion.complaint()
        if has_missed and self._settings.fuse:
            raise ValueError(
                "evaluate writes to a weight's .data, which a fused model misses; pass fuse=False"
            )
        return self._stage.run(arithmetics_of(trial), self._evaluate)[0] if has_missed else score

    def _evaluate(self) -> float:
        """Every trial draws the same random numbers, whichever came before it."""
        model, fusion = self._stage.model, self._fusion
        device = device_of(model)
        gpus = [device.index] if device is not None and device.type == "cuda" else []
        fused = nullcontext() if fusion is None else fusion.applied()
        with torch.random.fork_rng(gpus), torch.no_grad(), fused:
            torch.default_generator.manual_seed(0)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(0)
            return _as_score(self._settings.evaluate(model))


def arithmetics_of(trial: Trial) -> dict[str, Arithmetic]:
    return {layer: candidate.arithmetics[layer] for layer, candidate in trial.items()}


def _unprepared(trial: Trial) -> list[Circuit]:
    circuits = {a.effective_multiplier._circuit: None for a in arithmetics_of(trial).values()}
    return [circuit for circuit in circuits if "prepared" not in vars(circuit)]


def _as_score(value: Any) -> float:
    try:
        return float(value.__float__())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        raise TypeError(f"evaluate returned {value!r:.80}; return one number") from None
