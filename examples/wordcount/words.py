"""The steps of a word count. A step finds the files of earlier ones in $SUBLET_INPUTS/STEP/INDEX."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

META = json.loads(os.environ["SUBLET_META"])
INPUTS = Path(os.environ["SUBLET_INPUTS"])


def split() -> None:
    files = sorted(str(path) for path in Path(META["root"]).rglob("*" + META["suffix"]) if path.is_file())
    for shard in range(META["shards"]):
        Path(f"shard-{shard}.json").write_text(json.dumps(files[shard :: META["shards"]]))


def plan() -> None:
    """Prints a line for each subtask of the map step, and adds to the meta."""
    shards = sorted(INPUTS.glob("split/0/shard-*.json"))
    files = sum(len(json.loads(shard.read_text())) for shard in shards)
    Path(os.environ["SUBLET_META_FILE"]).write_text(json.dumps(META | {"files": files}))
    print(*shards, sep="\n")


def write(counts: Counter[bytes]) -> None:
    Path("counts.txt").write_bytes(b"".join(b"%d %s\n" % (count, word) for word, count in counts.most_common()))


def count() -> None:
    counts: Counter[bytes] = Counter()
    for name in json.loads(Path(os.environ["SUBLET_ITEM"]).read_text()):
        counts.update(Path(name).read_bytes().split())
    write(counts)


def reduce() -> None:
    counts: Counter[bytes] = Counter()
    for part in INPUTS.glob("map/*/counts.txt"):
        fields = part.read_bytes().split()
        for number, word in zip(fields[::2], fields[1::2]):
            counts[word] += int(number)
    write(counts)
    print(f"{counts.total()} words in {META['files']} files")


if __name__ == "__main__":
    {"split": split, "plan": plan, "map": count, "reduce": reduce}[sys.argv[1]]()
