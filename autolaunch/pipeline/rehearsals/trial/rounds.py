"""Decides which candidate is launched when, within the time budget, and which one is chosen."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from autolaunch import console
from autolaunch.formats.mapping import Plan
from autolaunch.formats.trial import DEFAULT, Candidate, Trial
from autolaunch.phrases import change, duration
from autolaunch.pipeline.rehearsals.trace import SKIP_SAVING
from autolaunch.pipeline.rehearsals.trial import timing
from autolaunch.pipeline.rehearsals.trial.candidates import Proposal
from autolaunch.pipeline.rehearsals.trial.launches import Timed, Timer
from autolaunch.pipeline.rehearsals.trial.timing import Estimate
from autolaunch.report.trial import measured

_MOST_ROUNDS = 3


class Rounds:
    def __init__(
        self,
        proposals: Sequence[Proposal],
        timer: Timer,
        plan_of: Callable[[Proposal], Plan],
        on_change: Callable[[Trial], None],
    ) -> None:
        self._proposals = {proposal.name: proposal for proposal in proposals}
        self._timed: dict[str, list[Timed]] = {name: [] for name in self._proposals}
        self._timer, self._plan_of, self._on_change = timer, plan_of, on_change
        self.is_cut_short = False  # by the budget
        self._lost_node = self._is_inconclusive = False

    async def run(self, began: float, deadline: float) -> Trial:
        """Time the candidates until `deadline`, and return the result.

        The trial has run since `began`, and the time so far is taken as the length of one launch.
        """
        challengers = [name for name in self._proposals if name != DEFAULT]
        room = int((deadline - time.monotonic()) / (time.monotonic() - began))
        self.is_cut_short = room <= len(challengers) > 1
        # The default goes last, so that caches which get warmer from launch to launch favour no challenger.
        await self._round([*challengers[: max(1, room - 1)], DEFAULT], deadline)
        for number in range(1, _MOST_ROUNDS):
            if self._lost_node or not (rival := self._unsettled()):
                break
            # Each round reverses the last, so that a steady drift cancels.
            if not await self._round([DEFAULT, rival] if number % 2 else [rival, DEFAULT], deadline):
                break
        return self._decide(time.monotonic() - began)

    @property
    def is_worth_keeping(self) -> bool:
        """Whether to cache the result. It says nothing if the default failed, a node was lost or noise prevailed."""
        return self._estimate(DEFAULT) is not None and not (self._lost_node or self._is_inconclusive)

    async def _round(self, names: Sequence[str], deadline: float) -> bool:
        """Time each candidate once. Returns False if time ran out, a node was lost, or the script cannot be timed."""
        for position, name in enumerate(names):
            self._on_change(Trial(None, self._candidates(), unit=self._timer.pace.unit))
            seconds = (deadline - time.monotonic()) / (len(names) - position)
            if seconds > 0:
                again = " again" * bool(self._timed[name])
                console.note(f"Trial: timing the {name} order{again}, for at most {seconds:.0f} s.")
                timed = await self._timer.time(name, self._plan_of(self._proposals[name]), self._best(name), seconds)
            else:
                timed = Timed(None, out_of_time=True)
            self._timed[name].append(timed)
            if timed.estimate:
                alone = Candidate(name, None, timed.estimate.seconds, timed.estimate.uncertainty)
                console.note(f"Trial: the {name} order took {measured(alone)} per {self._timer.pace.unit}.")
            self.is_cut_short |= timed.out_of_time
            self._lost_node = timed.lost_node
            # A script that saves by the clock may leave time for a fast candidate, and none for a slow one.
            if timed.lost_node or (timed.writes_too_early and not self._estimates(but="")):
                return False
        return not any(self._timed[name][-1].out_of_time for name in names)

    def _estimate(self, name: str) -> Estimate | None:
        launches = [timed.estimate for timed in self._timed[name] if timed.estimate]
        return timing.combine(launches) if launches and not self._has_failed(name) else None

    def _has_failed(self, name: str) -> bool:
        return any(timed.failed for timed in self._timed[name])

    def _estimates(self, but: str) -> dict[str, Estimate]:
        return {name: estimate for name in self._timed if name != but and (estimate := self._estimate(name))}

    def _best(self, but: str) -> Estimate | None:
        """Return the best estimate among the other candidates. A launch that is far slower is stopped early."""
        traced = self._timer.pace.step_seconds
        known = [*self._estimates(but).values(), *([Estimate(traced)] if traced and but != DEFAULT else [])]
        return min(known, key=lambda estimate: estimate.high, default=None)

    def _leader(self) -> str | None:
        """Return the fastest candidate other than the default."""
        estimates = self._estimates(DEFAULT)
        return min(estimates, key=lambda name: estimates[name].seconds, default=None)

    def _unsettled(self) -> str | None:
        """Return the candidate to time again: a leader whose lead is unconfirmed, or else one that noise may hide."""
        leader, default = self._leader(), self._estimate(DEFAULT)
        if not (leader and default) or (standing := self._standing(leader)) == "won":
            return None
        if standing == "open":
            return leader
        return noisy[0] if (noisy := self._hidden_by_noise(default)) else None

    def _hidden_by_noise(self, default: Estimate) -> tuple[str, Estimate] | None:
        """Return the fastest candidate whose gain the noise could have hidden, if there is one."""
        noisy = [pair for pair in self._estimates(DEFAULT).items() if timing.may_hide_gain(pair[1], default)]
        return min(noisy, key=lambda pair: pair[1].seconds, default=None)

    def _standing(self, name: str) -> str:
        challenger, default = self._estimate(name), self._estimate(DEFAULT)
        assert challenger and default
        return timing.standing(challenger, default, self._timer.pace.step_seconds)

    def _candidates(self, is_over: bool = False) -> tuple[Candidate, ...]:
        rows = []
        for name, launches in self._timed.items():
            seconds, uncertainty, *_ = estimate if (estimate := self._estimate(name)) else (None, None)
            telling = [timed for timed in launches if not timed.out_of_time]
            remark = telling[-1].remark if telling else "out of time" * (is_over and self.is_cut_short)
            predicted = self._proposals[name].predicted_seconds
            rows.append(Candidate(name, predicted, seconds, uncertainty, len(telling), self._has_failed(name), remark))
        return tuple(rows)

    def _decide(self, seconds: float) -> Trial:
        """Choose the placement and say why. `seconds` is how long the trial took."""
        unit, leader, default = self._timer.pace.unit, self._leader(), self._estimate(DEFAULT)
        trial = Trial(DEFAULT, self._candidates(is_over=True), "", unit, round(seconds, 3))
        best = self._estimate(leader) if leader else None
        if self._lost_node:
            why = "a node was lost during the trial"
        elif not (leader and default) and any(timed.writes_too_early for row in self._timed.values() for timed in row):
            why = f"the script writes a file after too few {unit}s to be timed. {SKIP_SAVING.rstrip('.')}"
        elif leader and self._has_failed(DEFAULT):
            return trial._replace(chosen=leader, verdict=f"The default order failed, so the {leader} order is chosen.")
        elif not (leader and best and default):
            why = "the time ran out; --trial-seconds allows more" if self.is_cut_short else "no other could be timed"
        elif (standing := self._standing(leader)) == "won":
            verdict = (
                f"Measured: a {unit} takes {duration(best.seconds)} in the {leader} order, against "
                f"{duration(default.seconds)} in the default order ({change(default.seconds, best.seconds)}). "
                f"So few {unit}s give only a rough size of the gain, and another launch can fall outside the +/- below."
            )
            payback = math.ceil(seconds / (default.seconds - best.seconds))
            return trial._replace(chosen=leader, verdict=verdict, payback_steps=payback)
        elif noisy := self._hidden_by_noise(default):
            self._is_inconclusive = True
            name, other = noisy
            side = "faster" if other.seconds < default.seconds else "slower"
            return trial._replace(
                verdict=f"The trial is inconclusive, so the default order is kept for this launch. The {name} order "
                f"was {side}, but the steps varied too much to be sure of that ({_noise(*noisy, default)}). The result "
                f"is not cached, so the same command repeats the trial. Do that when the nodes and the network are "
                f"less busy{', and with a larger --trial-seconds' * self.is_cut_short}."
            )
        elif standing == "open" and self.is_cut_short:
            why = f"the time ran out before the {leader} order's lead was confirmed; --trial-seconds allows more"
        elif best.low > default.high:
            why = "it was the fastest"
        elif best.uncertainty + default.uncertainty < timing.LEAST_GAIN * default.seconds:
            why = f"no other was reliably faster by more than {timing.LEAST_GAIN:.0%}"
        else:
            why = f"no other was faster by more than the noise ({_noise(leader, best, default)})"
        return trial._replace(verdict=f"No gain was measured, and the default order is kept: {why}.")


def _noise(name: str, challenger: Estimate, default: Estimate) -> str:
    """Show how the noise follows from the two uncertainties."""
    share = (challenger.uncertainty + default.uncertainty) / default.seconds
    return (
        f"+/-{duration(challenger.uncertainty)} in the {name} order and +/-{duration(default.uncertainty)} in the "
        f"default order add up to {share:.0%} of the default order's {duration(default.seconds)}"
    )
