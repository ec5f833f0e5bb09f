"""Reads the archive that gpu.py writes, and lays out a card's results for the docs."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MOST_BYTES = 16 << 20
Record = dict[str, Any]


def read_archive(path: Path) -> Record:
    """The machine, each stage's outcome, the failed checks and a row for each timed job."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if m.filename.endswith(".json")]
            if sum(member.file_size for member in members) > _MOST_BYTES:
                raise SystemExit(f"{path} holds more than {_MOST_BYTES >> 20} MiB of results")
            return _record({m.filename: json.loads(archive.read(m)) for m in members})
    except (OSError, zipfile.BadZipFile, ValueError, LookupError, TypeError) as error:
        raise SystemExit(f"{path} is no archive of bench/gpu.py with timings: {error!r}") from None


def _record(files: dict[str, Any]) -> Record:
    machine, rows = (files.get("compiled.json") or files["benchmarks.json"])["machine"], {}
    # A row that was also timed beside torch.compile replaces the one that was not.
    for stage in ("benchmarks", "compiled"):
        found = files.get(f"{stage}.json", {})
        for job, row in found["rows"].items() if found.get("machine") == machine else ():
            if "ratio" in row:
                rows[job] = {**row, "compiled": stage == "compiled"}
    checks = [v.get("checks", {}) for name, v in files.items() if name.startswith("verdicts/")]
    return {
        "machine": machine,
        "stages": {stage: found["status"] for stage, found in files["stages.json"].items()},
        "failed_checks": {k: v for found in checks for k, v in found.items() if v != "passed"},
        "rows": rows,
    }


def file_name(record: Record) -> str:
    return re.sub(r"[^a-z0-9]+", "-", record["machine"].lower()).strip("-")[:100] + ".json"


def plain(text: object) -> str:
    """Anybody may send in an archive, so its text must not become markup."""
    return re.sub(r"[^A-Za-z0-9 ,.+/-]", lambda found: f"&#{ord(found[0])};", str(text))


def heading(record: Record) -> str:
    stages = ", ".join(f"{stage} {status}" for stage, status in record["stages"].items())
    failed = len(record["failed_checks"])
    return f"**{plain(record['machine'])}.** Stages: {plain(stages)}. Failed checks: {failed}."


HEADER = "Case | Ours, ms | Fastest peer | Ratio | Back to back | Target | Share of the limit"


def table_rows(record: Record) -> Iterator[tuple[str, ...]]:
    for job, row in sorted(record["rows"].items()):
        peer = min(row["peers"], key=row["peers"].get)
        yield (
            plain(job) + " (left to stock)" * row["only_stock"],
            f"{min(row['ours'].values()):.3g}",
            f"{row['peers'][peer]:.3g} {plain(peer)}" + " (eager only)" * (not row["compiled"]),
            f"{row['ratio']:.2f}" + " **miss**" * (not row["meets_target"]),
            f"{row['wall_ratio']:.2f}",
            f"{row['target'] or 1:g}",
            f"{row['share_of_limit']:.0%}",
        )
