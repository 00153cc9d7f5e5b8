import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Objects by name, each imported when it is looked up. So `--help` and a misspelt name do not wait for torch."""

    def __init__(self, **homes: str) -> None:
        self._homes = homes  # as "package.module:name"

    def __getitem__(self, name: str) -> T:
        return pkgutil.resolve_name(self._homes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)
