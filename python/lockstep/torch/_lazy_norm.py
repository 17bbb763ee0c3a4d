from typing import SupportsFloat

from .._core import StepReport, UsageError


class LazyNorm:
    """A step's global gradient norm, before clipping. It can be read once step() has returned."""

    def __init__(self) -> None:
        self._report: StepReport | None = None

    def item(self) -> float:
        if self._report is None:
            raise UsageError(
                "the gradients' norm is found by the step, so read it after optimizer.step(). "
                "A step whose norm is not finite is skipped in any case"
            )
        return self._report.grad_norm

    def __float__(self) -> float:
        return self.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification)

    def __repr__(self) -> str:
        return "<the norm of the coming step>" if self._report is None else repr(self.item())

    def __lt__(self, other: SupportsFloat) -> bool:
        return self.item() < float(other)

    def __le__(self, other: SupportsFloat) -> bool:
        return self.item() <= float(other)

    def __gt__(self, other: SupportsFloat) -> bool:
        return self.item() > float(other)

    def __ge__(self, other: SupportsFloat) -> bool:
        return self.item() >= float(other)
