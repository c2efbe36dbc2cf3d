"""Wraps a method of one object, and leaves its class alone."""

import functools
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


class Wrapped:
    """Unlike a closure it can be pickled, as a trainer is when it spawns its ranks."""

    def __init__(self, owner: Any, name: str, around: Method) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._earlier = vars(owner).get(name)

    @property
    def __wrapped__(self) -> Method:
        if self._earlier is not None:
            return self._earlier  # type: ignore[no-any-return]
        return functools.partial(getattr(type(self._owner), self._name), self._owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)


def wrap(owner: Any, **arounds: Method) -> None:
    """Each of `arounds` is called with the method of its name, and then that method's arguments."""
    for name, around in arounds.items():
        setattr(owner, name, Wrapped(owner, name, around))


def overrides(instance: Any, name: str, base: type) -> bool:
    """Whether it has another method of this name than `base`, apart from our own wrapping."""
    own = vars(instance).get(name)
    own = own._earlier if isinstance(own, Wrapped) else own
    return own is not None or getattr(type(instance), name, None) is not getattr(base, name, None)


def base_named(instance: Any, name: str) -> type | None:
    """Its most basic class of this name, whichever of Lightning's packages that is from."""
    return next((kind for kind in type(instance).__mro__[::-1] if kind.__name__ == name), None)
