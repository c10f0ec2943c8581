"""What the decoder refuses, compared with what protobuf refuses."""

import random
import re
import struct

import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError
from tensorflow.core.example import example_pb2

import beam_tfrecord as bt
import oracle

OTHER = pa.schema([("other", pa.int64())])
NO_EXAMPLE = r"record 1: .*not a tf\.Example"


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def field(number, *bodies):
    body = b"".join(bodies)
    return varint(number << 3 | 2) + varint(len(body)) + body


def entry(key, *values):
    return field(1, field(1, key), *(field(2, value) for value in values))


def protobuf_takes(message_class, record):
    try:
        # protobuf 3 stops at a stray tag without an error. A field after it makes that show.
        both = [record, record + b"\x18\x00"]
        return all(message_class().MergeFromString(data) == len(data) for data in both)
    except (DecodeError, UnicodeDecodeError):
        return False


def has_values(record, message_class):
    return re.search(r"(bytes|float|int64)_list", str(message_class.FromString(record)))


def decoder_takes(function, record, schema):
    try:
        function([record], schema)
    except bt.DataError as error:
        # The other errors are about whole records, such as one with steps of two kinds.
        return False if "not a tf.Example" in str(error) else None
    return True


ONE = field(3, field(1, b"\x01"))
CUT = field(3, field(1, b"\x80"))
HIDDEN_FAULTS = {
    "a cut varint": entry(b"a", CUT),
    "a varint of eleven bytes": entry(b"a", field(3, field(1, bytes(7), b"\x80" * 10, bytes(9)))),
    "part of a float": entry(b"a", field(2, field(1, b"abcde"))),
    "a name that is not UTF-8": entry(b"\xed\xa0\x80", ONE),
    "in an entry that a later one replaces": entry(b"a", CUT) + entry(b"a", ONE),
    "in a kind that a later one replaces": entry(b"a", field(2, field(1, b"abc")) + ONE),
    "in a key that a later one replaces": field(1, field(1, b"\xff"), field(1, b"a")),
    "values that are whole only when joined": entry(b"a", ONE[:2], ONE[2:]),
}


@pytest.mark.parametrize("entries", HIDDEN_FAULTS.values(), ids=HIDDEN_FAULTS)
def test_a_fault_in_a_wanted_feature_is_refused_even_in_bytes_that_are_not_needed(entries):
    assert not protobuf_takes(example_pb2.Example, field(1, entries))
    with pytest.raises(bt.DataError, match=NO_EXAMPLE):
        bt.decode_examples([b"", field(1, entries)])


class Mutator:
    """Writes random records, in which any message may be damaged while its parents stay whole."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def damaged(self, data, chance=0.02):
        rng = self.rng
        if rng.random() > chance:
            return data
        at = rng.randrange(len(data) + 1)
        # protobuf's back ends disagree on a length that is padded to between six and ten bytes.
        padding = b"\x80" * rng.choice([1, 2, 3, 10])
        new = rng.choice([b"", rng.randbytes(1), padding, b"\x1b\x1c", b"\0"])
        return data[:at] + new + data[at + rng.choice([0, 1, 1, 99]) :]

    def some(self, number, make, counts=(1, 1, 1, 1, 0, 2)):
        return b"".join(field(number, self.damaged(make())) for _ in range(self.rng.choice(counts)))

    def run(self, kind):
        rng, count = self.rng, self.rng.choice([0, 1, 1, 3, 20])
        if kind == 3:
            return b"".join(varint(rng.getrandbits(rng.choice([5, 20, 64]))) for _ in range(count))
        return rng.randbytes(4 * count)

    def feature(self, kinds=(1, 2, 3)):
        return b"".join(
            self.some(kind, lambda kind=kind: self.some(1, lambda: self.run(kind)))
            for kind in self.rng.choices(kinds, k=self.rng.choice([1, 1, 1, 2]))
        )

    def entries(self, value):
        def name():
            return self.rng.choice(["a", "b", "é雪"]).encode()

        return self.some(1, lambda: self.some(1, name) + self.some(2, value), counts=(1, 2, 3))

    def record(self, with_lists):
        record = self.some(1, lambda: self.entries(self.feature))
        if with_lists:
            kinds = [self.rng.randint(1, 3)]
            record += self.some(
                2, lambda: self.entries(lambda: self.some(1, lambda: self.feature(kinds)))
            )
        return self.damaged(record, chance=0.1)


@pytest.mark.filterwarnings("ignore:Unexpected end-group tag")
@pytest.mark.parametrize(
    ("function", "message_class"),
    [
        (bt.decode_examples, example_pb2.Example),
        (bt.decode_sequence_examples, example_pb2.SequenceExample),
    ],
    ids=["Example", "SequenceExample"],
)
def test_mutated_records_are_refused_exactly_when_protobuf_refuses_them(function, message_class):
    mutator, verdicts = Mutator(0), []
    for _ in range(2000):
        record = mutator.record(with_lists=message_class is example_pb2.SequenceExample)
        verdicts.append(protobuf_takes(message_class, record))
        if verdicts[-1] and not has_values(record, message_class):
            continue  # With unknown fields, it is taken for another message.
        # The values of features that are not asked for are not looked at.
        for schema in (None, OTHER) if verdicts[-1] else (None,):
            assert decoder_takes(function, record, schema) in (verdicts[-1], None), record
    assert 0.15 < verdicts.count(False) / len(verdicts) < 0.85


@pytest.mark.parametrize("function", [bt.decode_examples, bt.decode_sequence_examples])
@pytest.mark.parametrize("schema", [None, OTHER], ids=["no schema", "schema"])
@pytest.mark.parametrize("grade", [1, 0.5**0.5], ids=["parses", "does not parse"])
def test_a_ranking_list_is_not_taken_for_an_example(function, schema, grade):
    document, query = bt.encode_examples(pa.table({"grade": [grade, None], "q": [None, "a"]}))
    ranking_list = field(1, document.as_py()) + field(2, query.as_py())
    assert protobuf_takes(example_pb2.Example, ranking_list) == (grade == 1)
    with pytest.raises(bt.DataError, match=NO_EXAMPLE):
        function([b"", ranking_list], schema)


def test_an_odd_name_with_a_value_is_no_ranking_list():
    record = field(1, entry(field(1, b"a"), ONE))
    assert bt.decode_examples([record]).to_pylist() == [oracle.values(record)]


def test_a_record_with_only_unknown_fields_is_refused_wherever_it_stands():
    unknown = b"\x09" + struct.pack("<d", 1.7e9)
    known = [unknown + field(1, entry(b"a", ONE)), b""]
    assert len(bt.decode_examples(known)) == 2
    with pytest.raises(bt.DataError, match=r"record 2: the bytes are not a tf.Example"):
        bt.decode_examples([*known, unknown], OTHER)
