"""Google's real client against our own server, whose streams break on demand."""

import datetime
from collections import Counter
from decimal import Decimal

import apache_beam as beam
import pyarrow as pa
import pytest
from grpc import StatusCode

import beam_tfrecord as bt
import oracle
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._conversion.plans import plan_first
from beam_tfrecord._conversion.receipts import checked_receipts
from beam_tfrecord._sources.bigquery import session
from beam_tfrecord._sources.bigquery.sql import restriction
from beam_tfrecord._sources.filters.conditions import Condition
from beam_tfrecord.pipelines._cli import main
from bigquery_read import BigQueryRead, serving_tables
from conversions import ids, inputs_and_job, on_beam, on_threads
from helpers import collect, create, pipeline, run, tree
from servers import free_port

ROWS = pa.table({"id": range(100), "text": [f"row {n}" for n in range(100)], "fare": [0.5] * 100})


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(session, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(session, "PATIENCE_SECONDS", 0.05)
    own = BigQueryRead(ROWS)
    with serving_tables(own) as own.endpoint:
        own.url = f"bq://p.d.t?endpoint={own.endpoint}"
        yield own


def read(service, *flags, table="p.d.t", **options):
    transform = bt.ReadBigQueryBatches(table, endpoint=service.endpoint, **options)
    return pa.Table.from_batches(collect(lambda root: root | transform, *flags))


@pytest.mark.parametrize("flags", [[], ["--direct_num_workers=2"]])
def test_each_stream_is_read_once_and_its_small_batches_are_joined(service, flags):
    transform = bt.ReadBigQueryBatches("p.d.t", endpoint=service.endpoint)
    batches, counters = run(lambda root: root | transform, *flags)
    assert pa.Table.from_batches(batches).sort_by("id") == ROWS and len(batches) == 3
    assert sorted(service.reads) == [(0, 0), (1, 0), (2, 0)] and counters["rows_read"] == 100


@pytest.mark.parametrize(
    "code",
    ["UNAVAILABLE", "INTERNAL", "UNKNOWN", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"],
)
def test_a_broken_stream_goes_on_at_its_offset(service, code):
    tries = Counter()

    def twice_before_every_batch(stream, offset, row):
        tries[stream, row] += 1
        return tries[stream, row] <= 2 and StatusCode[code]

    service.fault = twice_before_every_batch
    assert read(service).sort_by("id") == ROWS
    assert [offset for stream, offset in service.reads if stream == 0] == [
        *(0, 0, 0, 10, 10, 20, 20, 30, 30)
    ]


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("UNAVAILABLE", "run the job again"),
        ("PERMISSION_DENIED", "roles"),
        ("FAILED_PRECONDITION", "six hours"),
    ],
)
def test_a_stream_that_stays_broken_fails_the_job_and_nothing_is_published(service, code, advice):
    service.fault = lambda stream, offset, row: (stream, row) == (2, 20) and StatusCode[code]
    with pytest.raises(
        bt.FileError, match=f"bq://p.d.t: cannot read it: the stream broke.\n.*{advice}"
    ):
        on_threads(service.url, "o/x")
    assert tree() == []


def test_a_service_that_is_not_there_is_given_up(service):
    with pytest.raises(bt.FileError, match=r"(?s)cannot read it: .*Check that it can be reached"):
        on_threads(f"bq://p.d.t?endpoint=127.0.0.1:{free_port()}", "o/x")


@pytest.mark.parametrize("rows", [{"row_count": 3}, {"arrow_record_batch": {}}])
def test_a_batch_that_contradicts_its_message_is_refused(service, rows, monkeypatch):
    from bigquery_read import _message

    def false(batch):
        data = {"serialized_record_batch": batch.serialize().to_pybytes()}
        return _message(batch, **{"arrow_record_batch": data, **rows})

    monkeypatch.setattr("bigquery_read._arrow", false)
    with pytest.raises(bt.DataError, match="a batch is not as BigQuery describes it"):
        on_threads(service.url, "o/x")


@pytest.mark.parametrize(
    ("table", "project", "flags", "payer", "path"),
    [
        ("a.d.t", None, [], "a", "a/datasets/d/tables/t"),
        ("a:d.t", None, ["--project=b"], "b", "a/datasets/d/tables/t"),
        (" `a.d.t`\n", "c", ["--project=b"], "c", "a/datasets/d/tables/t"),
        ("d.t", None, ["--project=b"], "b", "b/datasets/d/tables/t"),
        ("bq://x.com:a.d.é 1$2", None, [], "x.com:a", "x.com:a/datasets/d/tables/é 1$2"),
        ("x.com:a:d.t'; --", None, [], "x.com:a", "x.com:a/datasets/d/tables/t'; --"),
    ],
)
def test_names_and_who_pays(service, table, project, flags, payer, path):
    read(service, *flags, table=table, project=project)
    [request] = service.sessions
    assert (request.parent, request.read_session.table) == (f"projects/{payer}", f"projects/{path}")


def test_columns_and_the_restriction_go_to_the_service_as_they_are(service):
    given = {"columns": ["TEXT", "id"], "row_restriction": "text != 'it''s' -- %s {x}"}
    assert read(service, **given).column_names == ["text", "id"]
    options = service.sessions[0].read_session.read_options
    assert [list(options.selected_fields), options.row_restriction] == list(given.values())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "a table or a query"),
        ({"table": "p.d.t", "query": "SELECT 1"}, "a table or a query"),
        ({"table": "t"}, "named project.dataset.table"),
        ({"table": "p.d.t/../x.y"}, "named project.dataset.table"),
        ({"table": 7}, "named project.dataset.table"),
        ({"table": "d.t"}, "no project to run in"),
        ({"query": "SELECT 1"}, "no project to run in"),
        ({"query": " "}, "query must be text"),
        ({"table": "p.d.t", "columns": []}, "at least one column"),
        ({"table": "p.d.t", "temp_dataset": "d"}, "no effect without a query"),
        ({"query": "SELECT 1", "temp_dataset": "a/b"}, "temp_dataset must be"),
    ],
)
def test_mistakes_show_while_the_pipeline_is_built(given, message):
    with pytest.raises(bt.OptionError, match=message):
        pipeline() | bt.ReadBigQueryBatches(**given)


def test_it_takes_no_collection():
    with pytest.raises(bt.OptionError, match="takes no collection"):
        create(pipeline(), [1]) | bt.ReadBigQueryBatches("p.d.t")


def test_a_query_for_an_emulator_never_goes_to_google(service, monkeypatch):
    monkeypatch.delenv("BIGQUERY_EMULATOR_HOST", raising=False)
    with pytest.raises(Exception, match="Set BIGQUERY_EMULATOR_HOST"):
        read(service, table=None, query="SELECT 1", project="p")


def test_every_type_as_bigquery_sends_it_becomes_features(service):
    def marked(name, data_type):
        return pa.field(
            name, data_type, metadata={"ARROW:extension:name": f"google:sqlType:{name}"}
        )

    interval, time = pa.month_day_nano_interval(), datetime.datetime(1970, 1, 1, 0, 0, 1)
    columns = {
        pa.field("bignumeric", pa.decimal256(76, 38)): Decimal("1.5"),
        marked("datetime", pa.timestamp("us")): time,
        marked("geography", pa.string()): "POINT(1 2)",
        marked("json", pa.string()): "{}",
        marked("interval", interval): (1, -2, 3),
        marked("range", pa.struct({"start": pa.date32(), "end": pa.date32()})): {"start": 4},
        pa.field("gaps", pa.list_(pa.struct({"gap": interval}))): [{"gap": (5, 6, 7)}] * 2,
    }
    arrays = [pa.array([None, value] * 2, own.type) for own, value in columns.items()]
    service.table, service.streams = (
        pa.Table.from_arrays(arrays, schema=pa.schema(list(columns))),
        1,
    )
    expected = {
        "bignumeric": [1.5],
        "datetime": [1_000_000],
        "geography": [b"POINT(1 2)"],
        "json": [b"{}"],
        "range/start": [4],
        **{
            f"interval/{part}": [own]
            for part, own in [("months", 1), ("days", -2), ("nanoseconds", 3)]
        },
        **{
            f"gaps/gap/{part}": [own] * 2
            for part, own in [("months", 5), ("days", 6), ("nanoseconds", 7)]
        },
    }
    data = bt.convert(service.url, "o/x", manifest=True)
    assert list(map(oracle.values, bt.read_records(data))) == [{}, expected] * 2
    assert data.to_table()["interval"][1].as_py() == {"months": 1, "days": -2, "nanoseconds": 3}
    with pipeline() as root:
        batches = root | bt.ReadBigQueryBatches("p.d.t", endpoint=service.endpoint)
        batches | beam.Map(lambda batch: batch) | bt.WriteDataset("p/x")
    assert list(bt.read_records("p")) == list(bt.read_records("o"))


@pytest.mark.parametrize("convert", [on_threads, on_beam])
@pytest.mark.parametrize(
    ("output", "options"),
    [("o/x", {}), ("o/x@1", {}), ("o/x@3.gz", {}), ("o/x", {"max_records_per_shard": 7})],
)
def test_a_conversion_reads_each_stream_once_though_its_rows_are_unknown(
    service, convert, output, options
):
    paths = convert(service.url, output, Sizes(shard=1000), **options)
    assert ids(paths) == list(range(100)) and sorted(service.reads) == [(0, 0), (1, 0), (2, 0)]
    if "@3" in output:
        assert [len(ids(path)) for path in paths] == [34, 33, 33]


def test_a_conversion_on_several_workers_with_every_option(service):
    options = {"shuffle": True, "splits": {"a": 1, "b": 1}, "validate": False, "sample": 1.0}
    flags = ["--direct_num_workers=2", "--project=payer"]
    paths = on_beam(service.url, "o/x@2", Sizes(shard=1000), flags, **options)
    assert sorted(ids(paths)) == list(range(100)) and len(paths) == 4
    assert [request.parent for request in service.sessions] == ["projects/payer"]
    batches = collect(lambda root: root | bt.ReadTableBatches(service.url, ["id"], "fare > 0"))
    assert pa.Table.from_batches(batches).sort_by("id") == ROWS.select(["id"])


def test_another_pipeline_does_not_decide_who_pays(service):
    url = service.url.replace("p.d.t", "d.t")
    with pipeline("--project=first") as root:
        root | bt.ReadTableBatches(url)
        root | bt.TableToTFRecord(url, "o/x")
        root | "Own" >> bt.ReadTableBatches(f"{url}&project=own")
        pipeline("--project=second")
    bt.convert(service.url, "p/x")
    assert main(["convert", url, "q/x", "--project=flag"]) == 0
    payers = Counter(request.parent.removeprefix("projects/") for request in service.sessions)
    assert payers == {"first": 2, "own": 1, "p": 1, "flag": 1}


def test_each_stream_has_a_sample_of_its_own(service):
    service.table, service.streams = pa.table({"id": range(1600)}), 16
    reading = bt.ReadTableBatches(service.url, sample=0.1, seed=1)
    kept = pa.Table.from_batches(collect(lambda root: root | reading))["id"].to_pylist()
    assert 120 < len(kept) < 200 and len({own % 100 for own in kept}) > 60


@pytest.mark.parametrize("by_url", [False, True])
def test_a_reader_fails_if_the_runner_plans_twice(service, by_url, monkeypatch):
    monkeypatch.setattr(beam, "Impulse", lambda: TwoStarts())
    reading = bt.ReadBigQueryBatches("p.d.t", endpoint=service.endpoint)
    with pytest.raises(Exception, match="started reading BigQuery twice"):
        collect(lambda root: root | (bt.ReadTableBatches(service.url) if by_url else reading))


class TwoStarts(beam.PTransform):
    def expand(self, begin):
        return begin | beam.transforms.core.Impulse() | beam.FlatMap(lambda own: [own, own])


def test_the_tasks_of_two_sessions_are_not_mixed(service):
    def receipts():
        inputs, job = inputs_and_job(service.url, "o/x", Sizes(shard=1000))
        return [task.run(job) for task in plan_first(inputs, job, surveys=False)], job

    (first, job), (second, _) = receipts(), receipts()
    with pytest.raises(bt.Error, match="The runner repeated some work"):
        checked_receipts([first[0], *second[1:]], job)


@pytest.mark.parametrize(
    ("options", "selected", "pushed"),
    [
        ({"columns": ["id"]}, ["id"], ""),
        ({"exclude": ["text"]}, ["id", "fare"], ""),
        ({"columns": ["id"], "filters": "fare > 0 and id < 9"}, ["id", "fare"], "(`id` < 9)"),
        (
            {
                "columns": ["id", "text"],
                "rename": {"text": "k"},
                "split_key": "k",
                "splits": {"a": 1},
            },
            ["id", "text"],
            "",
        ),
    ],
)
def test_a_conversion_pushes_its_columns_and_filter_down(service, options, selected, pushed):
    assert ids(on_threads(service.url, "o/x", **options)) == list(range(9 if pushed else 100))
    last = service.sessions[-1].read_session.read_options
    assert (list(last.selected_fields), last.row_restriction) == (selected, pushed)


def test_named_columns_need_no_right_to_the_others(service):
    service.secret_columns = {"text"}
    assert len(ids(on_threads(service.url, "o/x", columns=["id"]))) == 100
    with pytest.raises(bt.FileError, match="Access Denied"):
        on_threads(service.url, "o/x")


def test_the_command_takes_settings_in_the_url(service, capsys):
    url = f"{service.url}&project=payer&row_restriction=id+1%20%3E%200"
    assert main(["convert", url, "o/x.gz", "--filter=id in (1, 2)"]) == 0 and ids("o") == [1, 2]
    request = service.sessions[-1]
    assert request.parent == "projects/payer"
    assert (
        request.read_session.read_options.row_restriction == "(id+1 > 0\n) AND (`id` IN (1, 2)\n)"
    )
    for words, message in [
        ([service.url, "--columns=txet"], 'Did you mean "text"?'),
        ([f"{service.url}&projct=x"], 'Did you mean "project"?'),
        ([f"{service.url}&row_restriction=text LIKE '%dec%'"], "Write each % as %25"),
        ([service.url, "--delimiter=;"], "no effect on BigQuery"),
        ([service.url, service.url], "is read alone"),
    ]:
        assert main(["convert", *words, "p/x"]) == 2 and message in capsys.readouterr().err


def test_a_table_with_no_rows_has_no_streams(service):
    service.table = ROWS[:0]
    assert (
        collect(lambda root: root | bt.ReadBigQueryBatches("p.d.t", endpoint=service.endpoint))
        == []
    )
    data = bt.convert(service.url, "o/x", manifest=True)
    assert (data.num_records, data.schema.names) == (0, ROWS.column_names)


@pytest.mark.parametrize(
    ("condition", "sql"),
    [
        ("1 <= n < 5", "((`n` >= 1) AND (`n` < 5))"),
        ("not (n > 1 or ok)", "(NOT (`n` > 1) AND `ok` NOT IN (TRUE))"),
        ("n is not None and x > 0.5", "`n` IS NOT NULL"),
        ("n == 1 or x > 0.5", None),
        ("n in (1, None)", None),
        ("n < 1.5 or n < 9223372036854775808", None),
        ("len(s) > 1 and n > n and True", None),
        (r"""s == "a'; DROP \\" """, r"`s` IN ('a\'; DROP \\')"),
        (r"s == 'a\n'", None),
        ("s != 'a' and s < 'b' and json == '{}'", None),
        ("day >= '2026-03-05'", "(`day` >= DATE '2026-03-05')"),
        ("day >= '2026-03-05 12:00' and day < '2026-13-05'", None),
        ("at < '2026-03-05T01:00+02:00'", "(`at` < TIMESTAMP '2026-03-04 23:00:00+00')"),
        ("local == '2026-03-05'", "`local` IN (DATETIME '2026-03-05 00:00:00')"),
        ("items is None and other == 1", None),
    ],
)
def test_only_what_bigquery_judges_as_we_do_is_pushed_down(condition, sql):
    types = {"n": pa.int64(), "x": pa.float64(), "ok": pa.bool_(), "s": pa.string()}
    types |= {"day": pa.date32(), "at": pa.timestamp("us", "UTC"), "local": pa.timestamp("us")}
    json = pa.field("json", pa.string(), metadata={"ARROW:extension:name": "google:sqlType:json"})
    schema = pa.schema([*types.items(), json, ("items", pa.list_(pa.int64()))])
    assert restriction(Condition(condition), schema) == sql
