"""A training run's folder: its lock, its log, its snapshots and its weights. docs/training.md lists the files."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from rcnn_cli.config.parse import RUN, RUN_CONFIG
from rcnn_cli.data.splits.of_run import is_run_record
from rcnn_cli.data.splits.split_file import SPLIT
from rcnn_cli.files.atomic import write_bytes, write_json
from rcnn_cli.files.read import read_json, require_known_version
from rcnn_cli.messages import InputError, log
from rcnn_cli.report.html import METRICS, REPORT
from rcnn_cli.report.model_card import MODEL_CARD
from rcnn_cli.weights.checkpoint import FORMAT_VERSION, DamagedFile, on_host, read_tensors, write_tensors
from rcnn_cli.weights.read import BEST, FINAL, SNAPSHOTS
from rcnn_cli.weights.types import Tensors

Record = dict[str, Any]
LOG = "log.jsonl"
_WRITTEN = (RUN_CONFIG, LOG, BEST, FINAL, METRICS, REPORT, MODEL_CARD, SPLIT, SNAPSHOTS)
_SNAPSHOTS_KEPT = 2
_LONGEST_LINE = 1 << 16


def iterations_done(last_line: Record) -> int:
    return int(last_line.get("iteration", -1)) + 1


class Snapshot(NamedTuple):
    tensors: Tensors
    line: Record  # the log line of the last iteration done; empty before the first iteration
    groups_per_microbatch: dict[str, int]  # by kind of device

    @property
    def done(self) -> int:
        return iterations_done(self.line)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.writing: Future[None] | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=2)  # a killed run's workers take a moment to notice
        except filelock.Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or give another folder with -o."
            ) from None
        try:
            for leftover in [*self.path.glob(".partial-*"), *self.path.glob("snapshots/.partial-*")]:
                leftover.unlink()
            yield
        finally:
            lock.release()

    def about(self) -> Record | None:
        """Read run.json: what the run was started with and, once finished, its result. None if there is no run here."""
        if not (self.path / RUN).exists():
            if taken := [path.relative_to(self.path) for pattern in _WRITTEN for path in self.path.glob(pattern)]:
                raise InputError(
                    f"{self.path} is not a run's folder, and training would overwrite its {taken[0]}. "
                    "Give another with -o."
                )
            return None
        about = read_json(self.path / RUN, Record, "a run's record")
        if isinstance(version := about.get("format_version"), int):
            require_known_version(self.path, version, FORMAT_VERSION)
        if not is_run_record(about):
            raise InputError(f"{self.path} has a {RUN} that is not rcnn's, or is damaged. Give another folder with -o.")
        return about

    def write_about(self, about: Record) -> None:
        write_json(self.path / RUN, {"format_version": FORMAT_VERSION} | about)

    def keep_final(self, done: int) -> None:
        """Copy a finished run's weights and reports to names that include `done`, before the run is extended."""
        self._keep(FINAL, f"model_iter{done}.safetensors")
        for name in (BEST, METRICS, REPORT, MODEL_CARD):
            self._keep(name, name.replace(".", f"_of_{done}."))

    def keep_config_unless(self, written: str) -> None:
        """Back up config.yaml if it differs from `written`, as it does once the user has edited it.

        A resumed run calls this before it writes the file again.
        """
        with suppress(FileNotFoundError):
            if (self.path / RUN_CONFIG).read_bytes() != written.encode():
                self._keep(RUN_CONFIG, "config_edited.yaml")

    def _keep(self, name: str, copy: str) -> None:
        """Copy the file `name` to `copy`. If a different file already has that name, add a checksum to the name."""
        with suppress(FileNotFoundError):
            content, path = (self.path / name).read_bytes(), self.path / copy
            if path.exists() and path.read_bytes() != content:
                path = path.with_stem(f"{path.stem}_{hashlib.sha256(content).hexdigest()[:8]}")
            write_bytes(path, content)

    def lines(self) -> list[Record]:
        """Return the log's records, without a last line that was only partly written."""
        lines = []
        with suppress(FileNotFoundError, ValueError), (self.path / LOG).open("rb") as file:
            for line in file:
                lines.append(json.loads(line))
        return lines

    def write_log(self, lines: list[Record]) -> None:
        write_bytes(self.path / LOG, "".join(json.dumps(line) + "\n" for line in lines).encode())

    def replace_last_line(self, line: Record) -> None:
        """Replace the log's last line. If this is interrupted, the snapshot saved just before still has the line."""
        self.finish_writing()
        with (self.path / LOG).open("rb+") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
            file.truncate(start + file.read().rstrip().rfind(b"\n") + 1)
        self.add_line(line)

    def add_line(self, line: Record) -> None:
        with (self.path / LOG).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def snapshots(self) -> list[Path]:
        return sorted(self.path.glob(SNAPSHOTS))

    def latest_snapshot(self) -> Snapshot | None:
        faults = []
        for path in reversed(self.snapshots()):
            try:
                tensors, record = read_tensors(path)
                if "line" not in record:
                    raise DamagedFile(f"{path} is not a snapshot.")
            except DamagedFile as error:
                faults.append(str(error))
                continue
            for fault in faults:
                log.warning(f"{fault} Falling back to {path.name}.")
            return Snapshot(tensors, record["line"], record["groups_at_once"])
        if faults:
            advice = "No snapshot is whole. Train into another folder, perhaps from TRAIN.WEIGHTS of this one."
            raise InputError("\n".join([*faults, advice]))
        return None

    def save_snapshot(self, snapshot: Snapshot, model: Record) -> None:
        """Copy `snapshot` to the CPU, and write it in a background thread.

        `model` is the metadata that describes the model, which lets the file be loaded as weights too.
        """
        self.finish_writing()
        writer = ThreadPoolExecutor(1)
        copy = snapshot._replace(tensors=on_host(snapshot.tensors), line=dict(snapshot.line))
        self.writing = writer.submit(self._write_snapshot, copy, model)
        writer.shutdown(wait=False)

    def finish_writing(self, wait: bool = True) -> None:
        """Wait for the background write, and raise its error if it failed.

        Without `wait`, only check a finished one.
        """
        if self.writing is not None and (wait or self.writing.done()):
            writing = self.writing
            self.writing = None
            writing.result()

    def _write_snapshot(self, snapshot: Snapshot, model: Record) -> None:
        with (self.path / LOG).open("a") as file:
            os.fsync(file.fileno())  # the log must reach at least as far as the snapshot
        path = self.path / "snapshots" / f"state_{snapshot.done:09}.safetensors"
        write_tensors(
            path, snapshot.tensors, model | {"line": snapshot.line, "groups_at_once": snapshot.groups_per_microbatch}
        )
        # A snapshot with a higher number was found damaged when the run resumed, so it is deleted too.
        kept = [earlier for earlier in self.snapshots() if earlier <= path][-_SNAPSHOTS_KEPT:]
        for other in self.snapshots():
            if other not in kept:
                other.unlink()

    def best_record(self) -> Record:
        """Return the metadata of the best weights, or an empty record if they are missing or damaged."""
        with suppress(DamagedFile):
            return read_tensors(self.path / BEST)[1]
        return {}
