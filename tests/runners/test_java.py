"""Java, which Hadoop and Spark read with, passes over the table in our gzip files."""

import subprocess

import pytest

import beam_tfrecord as bt
from helpers import frame, save

PROGRAM = b"""
class Inflate {
  public static void main(String[] paths) throws Exception {
    new java.util.zip.GZIPInputStream(new java.io.FileInputStream(paths[0])).transferTo(System.out);
    System.out.flush();
  }
}
"""


@pytest.mark.parametrize("blocks", [0, 3000])
def test_java_reads_our_gzip(blocks):
    records = [b"%d" % number for number in range(blocks)]
    with bt.TFRecordWriter("x.gz", block_bytes=1) as writer:
        writer.write_batch(records)
    assert subprocess.check_output(["java", save("Inflate.java", PROGRAM), "x.gz"]) == frame(
        records
    )
