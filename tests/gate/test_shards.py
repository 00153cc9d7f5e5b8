import json
import shutil
from pathlib import Path

import pytest

from normopt.gate.entry import Entry
from normopt.gate.shards import Shard


@pytest.mark.parametrize("total", [1, 2, 3, 10])
def test_shards_hold_each_entry_once_and_a_fair_part_of_each_target(total):
    entries = [Entry(f"{model} {target}", model, target=target) for model in "abcde" for target in ("cpu", "onnx")]
    shards = [Shard(number, total).take(entries) for number in range(1, total + 1)]
    assert sorted(entry.id for shard in shards for entry in shard) == [entry.id for entry in entries]
    slow = [sum(entry.target == "onnx" for entry in shard) for shard in shards]
    assert max(slow) - min(slow) <= 1


def test_merging(zoo, gate, cli):
    zoo("small", "small; model_args.blocks = 1", "exits")
    assert list(gate("--shard 1/3 -o parts/a")) == ["small"]
    gate("--shard 2/3 -o parts/b")
    result = cli("gate-merge parts", 1)
    assert "Missing shards: 3/3. No result for: nets.py:exits cpu" in result.stderr
    assert "Missing shards" in Path("gate-results/junit.xml").read_text()

    gate("--shard 3/3 -o parts/b", 1)
    merged = json.loads(cli("gate-merge parts --json", 1).stdout)
    assert [entry["status"] for entry in merged["entries"]] == ["passed", "passed", "failed"] and not merged["problems"]

    shutil.copytree("parts/a", "again")
    assert "both shard 1/3" in cli("gate-merge parts again", 2).stderr
    assert not Path("gate-results/results.json").exists()
    file = Path("again/results-1-of-3.json")
    own = json.loads(file.read_text())
    for change, words in [
        ({"zoo_digest": "0"}, "another zoo"),
        ({"shard": [1, 4]}, "3 shards, not 4"),
        ({"libraries": own["libraries"] | {"timm": "0"}}, "timm 0 ->"),
        ({"version": 2}, "Upgrade"),
        ({"entries": 1}, "does not hold the results"),
    ]:
        file.write_text(json.dumps(own | change))
        assert words in cli("gate-merge again parts/b", 2).stderr


def test_merging_nothing_is_not_a_pass(cli):
    Path("empty").mkdir()
    assert "There is no results-N-of-M.json" in cli("gate-merge empty", 2).stderr
    assert "There is no absent" in cli("gate-merge absent", 2).stderr
