"""Split a selection among machines, and join their results."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from normopt.errors import InputError
from normopt.gate import fingerprints
from normopt.gate.entry import Entry
from normopt.gate.results import Results


class Shard(NamedTuple):
    number: int  # from 1
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise InputError(f"--shard must be NUMBER/TOTAL counted from 1, as in 2/8, not '{text}'.")
        return cls(int(found[1]), int(found[2]))

    def take(self, entries: Sequence[Entry]) -> list[Entry]:
        """Dealt out target by target, since targets differ in cost."""
        dealt = {entry.id for entry in sorted(entries, key=lambda entry: entry.target)[self.number - 1 :: self.total]}
        if not dealt:
            raise InputError(f"Shard {self.number}/{self.total} is empty. Use at most {len(entries)} shards.")
        return [entry for entry in entries if entry.id in dealt]


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no {path}. Name the shards' results, or folders that hold them.")
        yield from sorted(path.rglob("results-*-of-*.json")) if path.is_dir() else [path]


def merge(paths: Sequence[Path]) -> Results:
    """A missing shard fails the verdict. Results that do not belong together are refused."""
    parts = {path: Results.read(path) for path in {path.resolve(): path for path in _files(paths)}.values()}
    if not parts:
        raise InputError(f"There is no results-N-of-M.json in {', '.join(map(str, paths))}. `gate --shard` writes it.")
    first_path, first = next(iter(parts.items()))
    seen: dict[int, Path] = {}
    total = (first.shard or (1, 1))[1]
    for path, part in parts.items():
        number, own_total = part.shard or (1, 1)
        conflicts = {
            f"other libraries ({fingerprints.changes(first.libraries, part.libraries)})": part.libraries
            != first.libraries,
            "another zoo or selection": (part.zoo_digest, part.selection) != (first.zoo_digest, first.selection),
            f"{own_total} shards, not {total}": own_total != total,
        }
        if conflict := next((words for words, found in conflicts.items() if found), None):
            raise InputError(f"{path} is not from the same run as {first_path}: it had {conflict}. Merge one run.")
        if seen.setdefault(number, path) != path:
            raise InputError(f"{seen[number]} and {path} are both shard {number}/{total}. Leave one out.")
    results = {result.id: result for part in parts.values() for result in part.entries}
    problems = list(dict.fromkeys(problem for part in parts.values() for problem in part.problems))
    if unrun := [name for name in first.selection if name not in results]:
        numbers = range(1, min(total, len(first.selection)) + 1)  # any further shard is empty
        absent = ", ".join(f"{number}/{total}" for number in numbers if number not in seen)
        cause = f"Missing shards: {absent}" if absent else "The shards are incomplete"
        problems.append(f"{cause}. No result for: {', '.join(unrun[:8])}{', ...' * (len(unrun) > 8)}.")
    return dataclasses.replace(
        first,
        shard=None,
        seconds=round(sum(part.seconds for part in parts.values()), 1),
        entries=[results[name] for name in first.selection if name in results],
        problems=problems,
        notices=list(dict.fromkeys(notice for part in parts.values() for notice in part.notices)),
    )
