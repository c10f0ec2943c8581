"""`manifest`: describes shards that another tool wrote, or brings our own manifest up to date."""

from argparse import Namespace

from beam_tfrecord._dataset.finder import describe
from beam_tfrecord._dataset.manifest_updates import write_manifests
from beam_tfrecord._dataset.tfds_export import refuse_unreadable, write_tfds_metadata
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import match
from beam_tfrecord._files.side_files import TFDS_INFO, is_our_tfds_info
from beam_tfrecord._output.catalog import shown

from .arguments import Parser, add_reading_flags, reader_for
from .terminal import counted, printable

SUMMARY = "read a folder's shards, and write or refresh their manifest"
EXAMPLES = {"Describe another tool's shards, or accept a change to ours.": "manifest plain"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("paths", nargs=1, metavar="FOLDER", help="the data set's folder")
    parser.flag("--tfds", action="store_true", help="also make it load in TensorFlow Datasets")
    add_reading_flags(parser, can_skip=False)


def run(arguments: Namespace) -> None:
    if len(arguments.paths) > 1:
        raise OptionError("manifest takes one FOLDER. Run it for each.")
    path = storage.as_path(arguments.paths[0])
    folder = path.rstrip("/") + "/"
    # What an earlier --tfds wrote would go stale.
    tfds = arguments.tfds or (
        storage.is_file(folder + TFDS_INFO) and is_our_tfds_info(folder + TFDS_INFO)
    )
    if tfds and not storage.find_file(path):
        refuse_unreadable(folder, match(path).files)
    for manifest in write_manifests(path, reader_for(arguments), arguments.allow_incomplete):
        records = counted(sum(file.records for file in manifest.files), "record")
        files = counted(len(manifest.files), "file")
        print(f"{printable(shown(manifest.path))}: {records} in {files}")
    for written in write_tfds_metadata(folder, describe(path)) if tfds else ():
        print(printable(written))
