"""The batches that ExamplesToRecordBatches picks, and Beam's keywords for bad records."""

import inspect

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.transforms.error_handling import CollectingErrorHandler

import beam_tfrecord as bt
from beam_tfrecord._example.decode import MAX_CELLS
from helpers import collect, create, pipeline, run, through

GOOD, BAD = bt.encode_examples(pa.table({"x": [1]}))[0].as_py(), b"\xff"


def one_feature_each(keys, rows):
    template = bt.encode_examples(pa.table({"k0000": [7]}))[0].as_py()
    return [template.replace(b"0000", b"%04d" % key) for key in range(keys)] * (rows // keys)


def sizes_and_values(batch):
    values = sum(len(batch) - column.null_count for column in batch.columns)
    return len(batch), len(batch) * batch.num_columns, values


def decoded_sizes(records, transform):
    """Gives each good batch's rows, cells and values, and the bad records."""
    with bt.TFRecordWriter("x") as writer:
        writer.write_batch(records)

    def build(root):
        records = root | bt.ReadFromTFRecord("x") | beam.Map(lambda record: record)
        good, bad = records | transform.with_exception_handling()
        return good | beam.Map(sizes_and_values), bad | beam.Keys()

    (sizes, bad), counters = run(build)
    rows, cells, values = zip(*sizes, strict=True)
    assert counters["records_decoded"] == sum(rows)
    return sum(rows), max(cells), sum(values), bad


def test_valid_sparse_records_are_all_decoded():
    records = one_feature_each(1000, 150_000)
    records[70_000] = BAD
    rows, cells, values, bad = decoded_sizes(records, bt.ExamplesToRecordBatches())
    assert (rows, values, bad) == (149_999, 149_999, [BAD])
    assert MAX_CELLS // 4 < cells <= MAX_CELLS


NAMES = [f"k{key:04}" for key in range(1000)]
WIDE = pa.schema([(name, pa.int64()) for name in NAMES])


@pytest.mark.parametrize("options", [{"schema": WIDE}, {"columns": NAMES}], ids=["schema", "names"])
def test_batches_of_many_columns_are_bounded_in_cells(options):
    transform = bt.ExamplesToRecordBatches(**options)
    rows, cells, values, bad = decoded_sizes(one_feature_each(500, 20_000), transform)
    assert (rows, values, bad) == (20_000, 20_000, []) and MAX_CELLS // 2 < cells <= MAX_CELLS


def test_a_missing_embedding_counts_for_all_its_cells():
    schema = pa.schema([("embedding", pa.list_(pa.int8(), 10_000))])
    batches = through([GOOD] * 2000, bt.ExamplesToRecordBatches(schema))
    assert list(map(len, batches)) == [838, 838, 324]


def test_slices_keep_the_order_and_errors_count_through_them():
    records = one_feature_each(1000, 9000)
    batches = through(records, bt.ExamplesToRecordBatches(WIDE))
    assert len(batches) == 2
    assert [record.as_py() for batch in batches for record in bt.encode_examples(batch)] == records
    with pytest.raises(bt.DataError, match="record 9000: the bytes are not"):
        through([*records, BAD], bt.ExamplesToRecordBatches(WIDE))


@pytest.mark.parametrize("function", [bt.decode_examples, bt.decode_sequence_examples])
@pytest.mark.parametrize(
    "options", [{}, {"columns": ["x"]}, {"schema": pa.schema([("x", pa.list_(pa.int8()))])}]
)
def test_the_functions_work_in_a_map(function, options):
    def build(root):
        return create(root, [GOOD] * 2) | beam.BatchElements(2) | beam.Map(function, **options)

    assert [batch.to_pydict() for batch in collect(build)] == [{"x": [[1], [1]]}]


def handled(**keywords):
    return bt.ExamplesToRecordBatches().with_exception_handling(**keywords)


def test_a_threshold_counts_records_and_not_batches():
    good, bad = through([GOOD] * 9 + [BAD], handled(threshold=0.1))
    assert (list(map(len, good)), len(bad)) == ([9], 1)
    assert through([], handled(threshold=0)) == ([], [])
    with pytest.raises(bt.DataError, match=r"2 of 11 rows are bad, .* threshold of 0\.1"):
        through([GOOD] * 9 + [BAD] * 2, handled(threshold=0.1))


def test_the_other_two_transforms_take_a_threshold_too():
    rows = [{"x": [1]}] * 9 + [{"x": [None]}]
    schema = pa.schema([("x", pa.list_(pa.field("item", pa.int64(), nullable=False)))])
    for step, elements in (
        (bt.RecordBatchToExamples(), [pa.Table.from_pylist(rows)]),
        (bt.RowsToRecordBatches(schema), [*rows[:9], {"x": "text"}]),
    ):
        assert len(through(elements, step.with_exception_handling(threshold=0.1))[1]) == 1
        with pytest.raises(bt.DataError, match="1 of 10 rows are bad"):
            through(elements, step.with_exception_handling(threshold=0.09))


def test_a_threshold_can_hold_for_each_window():
    timed = [beam.window.TimestampedValue(GOOD, 0)] * 9 + [beam.window.TimestampedValue(BAD, 60)]
    with pytest.raises(bt.DataError, match="1 of 1 rows are bad"):
        through(timed, handled(threshold=0.5, threshold_windowing=beam.window.FixedWindows(60)))


def test_a_threshold_on_endless_input_needs_windows():
    records = create(pipeline(), [GOOD])
    records.is_bounded = False
    with pytest.raises(bt.OptionError, match="Pass threshold_windowing"):
        records | handled(threshold=0.5)


def test_an_error_handler_gets_the_bad_records():
    def build(root):
        with CollectingErrorHandler() as handler:
            good = create(root, [GOOD, BAD]) | handled(error_handler=handler, exc_class=ValueError)
        return good | beam.Map(len), handler.output() | beam.Keys()

    assert collect(build) == ([1], [BAD])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"main_tag": "fine"}, "always `good` and `bad`"),
        ({"timeout": 5}, "timeout=5: rows are converted a batch at a time"),
        ({"use_subprocess": True}, "a batch at a time"),
        ({"on_failure_callback": print}, "Map your function over `bad`"),
        ({"exc_class": KeyError}, "would set nothing aside"),
        ({"threshold": 10}, "a share from 0 to 1"),
        ({"threshold_windowing": beam.window.FixedWindows(1)}, "no effect without a threshold"),
        ({"treshold": 0.1}, 'Did you mean "threshold"'),
    ],
)
def test_a_keyword_of_beams_that_cannot_work_says_why(keywords, message):
    with pytest.raises(bt.OptionError, match=message):
        handled(**keywords)


def test_every_keyword_of_beams_is_taken_with_its_default():
    _, *keywords = inspect.signature(beam.ParDo.with_exception_handling).parameters.values()
    good, bad = through([GOOD, BAD], handled(**{item.name: item.default for item in keywords}))
    assert len(good) == len(bad) == 1


@pytest.mark.parametrize(("columns", "most_batches"), [(2000, 2), (20, 9)])
def test_wide_examples_are_read_in_larger_batches(columns, most_batches):
    table = pa.table({f"c{number}": [1] for number in range(columns)})
    [record] = bt.encode_examples(table).to_pylist()
    rows = 30_000_000 // len(record)
    with bt.TFRecordWriter("x.zst") as writer:
        writer.write_batch([record] * rows)
    steps = bt.ReadFromTFRecord("x.zst") | bt.ExamplesToRecordBatches() | beam.Map(len)
    sizes = collect(lambda root: root | steps)
    assert sum(sizes) == rows and most_batches - 2 < len(sizes) <= most_batches
