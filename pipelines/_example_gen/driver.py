"""What an ExampleGen's input splits name, and the fingerprint by which TFX caches a run."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfx.components.example_gen import driver, input_processor, utils
from tfx.dsl.io import fileio
from tfx.proto import example_gen_pb2, range_config_pb2
from tfx.types import standard_component_specs as specs
from tfx.utils import proto_utils

from beam_tfrecord._errors import FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import is_pair
from beam_tfrecord._files.patterns import Match, NoMatch, match, match_files
from beam_tfrecord._sources.bigquery.service import SCHEME as BIGQUERY_SCHEME
from beam_tfrecord._sources.bigquery.table import restricted
from beam_tfrecord._sources.delta.log import log_files

Properties = Mapping[str, Any]  # TFX's `exec_properties`

_EVERYTHING = "*"  # TFX's default pattern
_MARK = "beam_tfrecord:"


def input_config(properties: Properties) -> example_gen_pb2.Input:
    return proto_utils.json_to_proto(properties[specs.INPUT_CONFIG_KEY], example_gen_pb2.Input())


def stock_patterns(properties: Properties) -> list[str]:
    """Returns each input split's pattern, as TFX's own executors spell it."""
    base = properties[specs.INPUT_BASE_KEY]
    return [os.path.join(base, split.pattern) for split in input_config(properties).splits]


def table_patterns(properties: Properties) -> list[str]:
    """Returns each input split as `convert` would be given it."""
    base = properties[specs.INPUT_BASE_KEY]

    def joined(pattern: str) -> str:
        if pattern == _EVERYTHING:
            return str(base)
        if base.startswith(BIGQUERY_SCHEME):
            return restricted(base, pattern)
        path: str = os.path.join(base, pattern)
        # `span-1/*` is how TFX's users name a folder, which may be a Delta table.
        folder = path.removesuffix(f"/{_EVERYTHING}")
        return folder if any(log_files(folder)) else path

    return [joined(split.pattern) for split in input_config(properties).splits]


def stock_files(pattern: str, allow_incomplete: bool) -> tuple[list[Match], bool]:
    """Returns a pattern's files, and whether they are a lake's: only `key=value` folders match.

    Other folders are not entered, as they are not by TFX's own executors.
    """
    try:
        return match_files(pattern, allow_incomplete=allow_incomplete, descend=False), False
    except NoMatch:
        files = match_files(pattern, allow_incomplete=allow_incomplete)
        deeper = [file.path for file in files if file.path.count("/") > pattern.count("/")]
        if all(is_pair(path.split("/")[-2]) for path in deeper):
            return files, True
        raise


def refuse_blind_cache(pattern: str, files: Sequence[Match], properties: Properties) -> None:
    """Refuses files that the fingerprint misses, if TFX's own driver has taken it.

    That happens with `Executor` alone, and on Vertex AI. That driver enters no folder.
    """
    is_stock = _MARK not in (properties.get(utils.FINGERPRINT_PROPERTY_NAME) or _MARK)
    if is_stock and any(file.path.count("/") != pattern.count("/") for file in files):
        raise FileError(
            f"{pattern} does not match the files themselves, and here TFX's cache would miss "
            'changes in them.\nGive a pattern that does, such as "*/*", or use our components on '
            "an orchestrator that runs their driver."
        )


class TableDriver(driver.FileBasedDriver):
    """Adds every file that will be read to the fingerprint, however deep it lies."""

    def get_input_processor(
        self,
        splits: Iterable[example_gen_pb2.Input.Split],
        range_config: range_config_pb2.RangeConfig | None = None,
        input_base_uri: str | None = None,
    ) -> input_processor.InputProcessor:
        if (input_base_uri or "").startswith(BIGQUERY_SCHEME):
            return input_processor.QueryBasedInputProcessor(splits, range_config)
        return super().get_input_processor(splits, range_config, input_base_uri)

    def resolve_exec_properties(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        properties: dict[str, Any] = super().resolve_exec_properties(*arguments, **keywords)
        lines = [properties[utils.FINGERPRINT_PROPERTY_NAME]]
        if properties[specs.INPUT_BASE_KEY].startswith(BIGQUERY_SCHEME):
            # The Storage Read API does not tell whether a table has changed, so no run is reused.
            lines = [f"{_MARK}{uuid.uuid4().hex}"]
        elif paths := self._watched_paths(properties):
            facts = repr(storage.map_files(_facts, paths, paths[0])).encode(errors="replace")
            lines.append(f"{_MARK}{hashlib.sha256(facts).hexdigest()}")
        properties[utils.FINGERPRINT_PROPERTY_NAME] = "\n".join(lines)
        return properties

    def _watched_paths(self, properties: Properties) -> list[str]:
        paths: list[str] = []
        for pattern in table_patterns(properties):
            if log := sorted(file.path for file in log_files(pattern)):
                paths += log
            else:
                matched = match(pattern, allow_gaps=True)  # The executor decides about gaps.
                paths += [*(file.path for file in matched.files), *sorted(matched.manifests)]
        return paths


class LakeDriver(TableDriver):
    """Adds only a lake's files to the fingerprint. TFX's own covers all else that is read."""

    def _watched_paths(self, properties: Properties) -> list[str]:
        found = [stock_files(pattern, True) for pattern in stock_patterns(properties)]
        return [file.path for files, is_lake in found if is_lake for file in files]


def _facts(path: str) -> tuple[str, int, int]:
    if storage.is_remote(path):
        remote = fileio.stat(path)
        return path, remote.length, remote.mtime_nsec
    # TensorFlow rounds a local file's time to seconds, which would hide a quick rewrite.
    with storage.reporting(path, "read it"):
        local = os.stat(path)
    return path, local.st_size, local.st_mtime_ns
