"""The options as attributes, which `Clipper`, the optimizers and the callbacks all have."""

from typing import Any, Generic, TypeVar

from torch import Tensor

from fastclip._policy.policy import Limit, Policy

_T = TypeVar("_T")


class _Option(Generic[_T]):
    """It may be assigned between steps. A new threshold starts a new history."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: "HasPolicy | None", _: type) -> _T:
        return self if owner is None else owner._policy.options[self.name]  # type: ignore[return-value]

    def __set__(self, owner: "HasPolicy", value: _T) -> None:
        owner._assign(self.name, value)


class HasPolicy:
    """Its instances keep nothing in class attributes, which would hide them from the wrappers of
    Lightning and Fabric: those subclass an optimizer's class, and forward only what that lacks."""

    _policy: Policy
    max_norm = _Option[Limit]()
    norm_type = _Option[float | str]()
    clip_value = _Option[float | None]()
    skip_above = _Option[Limit]()
    max_skips = _Option[int | None]()

    def _assign(self, name: str, value: Any) -> None:
        self._policy.assign({name: value})

    @property
    def process_group(self) -> Any:
        return self._policy.process_group

    @property
    def skipped_steps(self) -> Tensor:
        """A 0-d count of the skipped steps, with those before a loaded checkpoint."""
        return self._policy.skips.total()
