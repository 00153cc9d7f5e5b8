"""Modules that report a change to themselves, which spares the guards looking at them on every call."""

from typing import Any

from torch import nn


class Reports:
    count = 0  # for the whole process, so that no module has to know its guard


def _reporting(method: Any) -> Any:
    def report(self: Any, *arguments: Any) -> Any:
        Reports.count += 1
        return method(self, *arguments)

    return report


def members(base: type[nn.Module]) -> dict[str, Any]:
    """For a subclass of `base`."""
    return {"__setattr__": _reporting(base.__setattr__), "__delattr__": _reporting(base.__delattr__), "_reports": True}


class Reporting(nn.Module):
    __setattr__, __delattr__, _reports = members(nn.Module).values()


class Children(dict[str, Any]):
    """For `_modules`, which tools that swap layers write to directly."""

    __setitem__, __delitem__ = _reporting(dict.__setitem__), _reporting(dict.__delitem__)
    pop, update, clear = _reporting(dict.pop), _reporting(dict.update), _reporting(dict.clear)
