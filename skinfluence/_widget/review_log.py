"""The JSON Lines file of a review: a header, then one line for each click.

Lines are only appended, so a crash can corrupt only the last one. A file of an earlier version is
migrated by the first new line. docs/review.md has the format.
"""

import codecs
import json
import math
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from .._sklearn.target_encoding import EncodedTargets, TargetEncoding
from .digests import compute_digest
from .row_reader import RowReader

FORMAT_NAME = "skinfluence-review"
FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)

# One value for each column of y.
RowLabel = tuple[Any, ...]


class ReviewDecision(NamedTuple):
    row_index: int
    # The true label, or None if the row was skipped.
    label: RowLabel | None


class ReviewLog:
    """Reads and appends to the log at `path`, and checks that it matches the training data."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        encoding: TargetEncoding,
        targets: EncodedTargets,
        row_reader: RowReader,
    ) -> None:
        # The notebook may change its working directory between two clicks.
        self.path = Path(path).expanduser().absolute()
        self._encoding = encoding
        self._row_reader = row_reader
        self._n_rows = len(targets.original_y)
        self._given_labels = targets.original_y
        # The version of the file on disk, and the records that a migration must carry over.
        self._version = FORMAT_VERSION
        self._loaded_records: list[dict[str, Any]] = []
        # For each column of y, a map from the stored JSON value to the class.
        self._classes_by_json_value = [
            {_to_json_scalar(label): label for label in classes.tolist()}
            for classes in encoding.classes or ()
        ]
        # In bytes: the file size at the last read or write, and the size of its complete lines.
        self._last_seen_file_size = 0
        self._complete_lines_size = 0
        self._is_final_newline_missing = False
        # The rows whose last stored target is outside the domain of the model's loss.
        self.rejected_row_indices: list[int] = []

    def load_decisions_or_create_file(self) -> list[ReviewDecision]:
        """Replay the log, and return the decisions in effect, in order of review.

        If the file is missing or holds only a prefix of the header, write the header. A truncated
        last line is ignored. Targets outside the domain of the loss are omitted, and their rows
        stored in `rejected_row_indices`. Raise ValueError if the file is corrupt or was written
        for other data.
        """
        content = self.path.read_bytes() if self.path.exists() else b""
        self._last_seen_file_size = len(content)
        body = content.removeprefix(codecs.BOM_UTF8).lstrip()
        if self._is_truncated_header(body):
            # Writing the header now also fails early if the path is not writable.
            self._append_record(self._build_header(FORMAT_VERSION))
            return []

        first_line, *lines = body.splitlines(keepends=True)
        header_line_number = 1 + content.count(b"\n") - body.count(b"\n")
        self._check_header(_parse_json_line(first_line))
        if lines and not lines[-1].endswith(b"\n") and _parse_json_line(lines[-1]) is None:
            content = content.removesuffix(lines.pop())
        self._complete_lines_size = len(content)
        self._is_final_newline_missing = not content.endswith(b"\n")

        labels_by_row_index: dict[int, RowLabel | None] = {}
        for line_number, line in enumerate(lines, start=header_line_number + 1):
            if not line.strip():
                continue
            try:
                self._apply_record(_parse_json_line(line), labels_by_row_index)
            except ValueError as error:
                raise self._make_error(f"cannot be used: line {line_number} {error}") from None
        self.rejected_row_indices = [
            row_index
            for row_index, label in labels_by_row_index.items()
            if self._is_target_out_of_range(label)
        ]
        for row_index in self.rejected_row_indices:
            del labels_by_row_index[row_index]
        return [ReviewDecision(*item) for item in labels_by_row_index.items()]

    def append_decision(self, decision: ReviewDecision) -> None:
        row_index, label = decision
        record: dict[str, Any] = {
            "action": "skip" if label is None else "verdict",
            "position": row_index,
            "row": self._row_reader.compute_row_digest(row_index, FORMAT_VERSION),
        }
        if label is not None:
            values = list(map(_to_json_scalar, label))
            record["label"] = values if len(values) > 1 else values[0]
            if not self._are_known_classes(values):
                record["new_class"] = True
        self._append_record(record)

    def append_undo(self, row_index: int) -> None:
        self._append_record({"action": "undo", "position": row_index})

    def _append_record(self, record: dict[str, Any]) -> None:
        """Append `record` as one line, and sync the file to disk.

        Raise OSError if the file size has changed since the last read or write by this object.
        """
        if self._get_file_size() != self._last_seen_file_size:
            raise OSError(
                f"{self.path} has changed since this widget read it, perhaps by another widget. "
                "Run the cell again to resume from it."
            )
        if self._version != FORMAT_VERSION:
            self._migrate_file()
        line = _serialize_json_line(record)
        if self._is_final_newline_missing:
            line = b"\n" + line
        try:
            with self.path.open("ab") as file:
                # Remove a partially written last line, which would otherwise corrupt the new one.
                file.truncate(self._complete_lines_size)
                _write_and_sync(file, line)
        except OSError:
            # A full disk can leave part of the line, or all of it. That click does not count.
            with suppress(OSError):
                os.truncate(self.path, self._complete_lines_size)
            raise
        finally:
            self._last_seen_file_size = self._get_file_size()
        self._complete_lines_size += len(line)
        self._is_final_newline_missing = False

    def _get_file_size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _migrate_file(self) -> None:
        """Replace the file atomically by one of the current version, with the same records."""
        records = [self._build_header(FORMAT_VERSION)]
        for record in self._loaded_records:
            if record["action"] != "undo":
                digest = self._row_reader.compute_row_digest(record["position"], FORMAT_VERSION)
                record = record | {"row": digest}
            records.append(record)
        content = b"".join(map(_serialize_json_line, records))
        target = self.path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as directory:
            temporary_path = Path(directory, target.name)
            with temporary_path.open("wb") as file:
                _write_and_sync(file, content)
            shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
        self._version = FORMAT_VERSION
        self._last_seen_file_size = self._complete_lines_size = len(content)
        self._is_final_newline_missing = False

    def _build_header(self, version: int) -> dict[str, Any]:
        labels = compute_digest(self._given_labels.ravel().tolist(), version)
        return {"format": FORMAT_NAME, "version": version, "rows": self._n_rows, "labels": labels}

    def _is_truncated_header(self, body: bytes) -> bool:
        return b"\n" not in body and any(
            _serialize_json_line(self._build_header(version)).startswith(body)
            for version in READABLE_VERSIONS
        )

    def _check_header(self, header: dict[str, Any] | None) -> None:
        if header is None or header.get("format") != FORMAT_NAME:
            raise self._make_error("is not a review file: its first line is not a valid header")
        if header.get("version") not in READABLE_VERSIONS:
            raise self._make_error(
                f"has the format version {header.get('version')!r}, but this skinfluence reads "
                f"only versions 1 to {FORMAT_VERSION}"
            )
        self._version = header["version"]
        if header.get("rows") != self._n_rows:
            raise self._make_error(
                f"was made for other data, with {header.get('rows')} rows and not {self._n_rows}"
            )
        if header.get("labels") != self._build_header(self._version)["labels"]:
            raise self._make_error(
                "was made for other data: the labels differ, or their order does. To resume, "
                "use the labels as they were before any correction"
            )

    def _apply_record(
        self, record: dict[str, Any] | None, labels_by_row_index: dict[int, RowLabel | None]
    ) -> None:
        """Apply one parsed line to `labels_by_row_index`, in place.

        Raise ValueError if `record` is invalid. The caller prefixes the message with "line <n>".
        """
        if record is None:
            raise ValueError("is not a JSON object")
        action = record.get("action")
        row_index = record.get("position")
        if action not in ("verdict", "skip", "undo"):
            raise ValueError(f"has the unknown action {action!r}")
        if type(row_index) is not int or not 0 <= row_index < self._n_rows:
            raise ValueError(
                f"has the position {row_index!r}, which is not an integer in [0, {self._n_rows})"
            )
        self._loaded_records.append(record)
        labels_by_row_index.pop(row_index, None)
        if action == "undo":
            return
        if record.get("row") != self._row_reader.compute_row_digest(row_index, self._version):
            raise ValueError(
                f"was made for other data: X had a different row at position {row_index}"
            )
        labels_by_row_index[row_index] = (
            None if action == "skip" else self._deserialize_label(record)
        )

    def _deserialize_label(self, record: dict[str, Any]) -> RowLabel:
        json_value: Any = record.get("label")
        values = json_value if isinstance(json_value, list) else [json_value]
        are_scalars = all(isinstance(value, str | int | float) for value in values)
        if are_scalars and len(values) == len(self._encoding.output_counts):
            if self._classes_by_json_value:
                if record.get("new_class") is True or self._are_known_classes(values):
                    pairs = zip(values, self._classes_by_json_value, strict=True)
                    return tuple(classes.get(value, value) for value, classes in pairs)
            elif all(type(value) in (int, float) and math.isfinite(value) for value in values):
                return tuple(map(float, values))
        raise ValueError(f"has the label {json_value!r}, which is not a valid value of y")

    def _are_known_classes(self, json_values: list[Any]) -> bool:
        """Return False if a value is a class that y lacks."""
        pairs = zip(json_values, self._classes_by_json_value, strict=False)
        return all(value in classes for value, classes in pairs)

    def _is_target_out_of_range(self, label: RowLabel | None) -> bool:
        if label is None or self._encoding.domain_loss is None:
            return False
        try:
            self._encoding.domain_loss.check_targets(np.array(label))
        except ValueError:
            return True
        return False

    def _make_error(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.path} {reason}. The file was not modified; pass another path to start a new "
            "review."
        )


def _write_and_sync(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def _to_json_scalar(value: Any) -> str | int | float:
    """Convert a label to a JSON scalar. Other types, such as dates, are stored as strings."""
    value = value.item() if hasattr(value, "item") else value
    return value if isinstance(value, str | int | float) else str(value)


def _serialize_json_line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode("ascii") + b"\n"


def _parse_json_line(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None
