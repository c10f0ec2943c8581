"""Parses the words of `convert` that may be Beam's flags."""

from argparse import ArgumentParser

from apache_beam.options.pipeline_options import PipelineOptions

from beam_tfrecord._beam_workarounds import pipeline_flag_parser

from .arguments import Parser, refuse_unknown


def split_off_paths(words: list[str], ours: ArgumentParser) -> tuple[list[str], PipelineOptions]:
    """Returns the words that are paths, and the options that the others give.

    A flag that neither Beam nor our parser knows is an error. Beam itself would ignore it.
    """
    parser = pipeline_flag_parser(Parser, ours.prog)
    parsed, paths = parser.parse_known_args(words)
    refuse_unknown(paths, ours, parser)
    defaults = vars(parser.parse_args([]))
    given = {name: value for name, value in vars(parsed).items() if value != defaults[name]}
    return paths, PipelineOptions([], **given)
