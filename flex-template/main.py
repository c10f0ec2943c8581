"""What Dataflow's launcher runs."""

import sys

from beam_tfrecord.pipelines.flex_template import main

sys.exit(main(sys.argv[1:]))
