from datetime import date, datetime

import pyarrow as pa
import pytest

import beam_tfrecord as bt
from helpers import parquet
from tables import source_rows, table_of

EPOCH = date(1970, 1, 1)
OLD_DATES = [{"version": "2.4.8"}, {"version": "3.5.0", "legacyDateTime": ""}]
OLD_TIMES = [{"version": "3.5.0", "legacyINT96": ""}, {"version": "3.0.1"}]


def julian(day):
    """Returns the day that Spark 2 stores for a date, by the Julian day number's usual formula."""
    year, month = day.year + 4800 - (day.month < 3), (day.month + 9) % 12
    return day.day + (153 * month + 2) // 5 + 365 * year + year // 4 - 32083 - 2440588


def saved(columns, marks, as_int96=True):
    metadata = {f"org.apache.spark.{key}": value for key, value in marks.items()}
    table = pa.table(columns).replace_schema_metadata(metadata)
    return parquet("x.parquet", table, use_deprecated_int96_timestamps=as_int96)


@pytest.mark.parametrize("marks", OLD_DATES)
def test_old_dates_are_those_that_spark_shows(marks):
    days = [date(year, *own) for year in range(1, 1582, 33) for own in [(2, 28), (3, 1)]]
    days += [date(1582, 10, 4), date(1500, 3, 1), date(300, 2, 28)]
    stored = pa.array([*map(julian, days), (date(1582, 10, 15) - EPOCH).days, None], pa.date32())
    nested = pa.ListArray.from_arrays(
        range(len(stored) + 1), pa.StructArray.from_arrays([stored], ["d"])
    )
    path = saved({"day": stored, "nested": nested}, marks)
    shown = [*days, date(1582, 10, 15), None]
    assert source_rows(path) == [{"day": day, "nested": [{"d": day}]} for day in shown]
    assert len(table_of(path, filters="day == '0001-02-28'")) == 1


@pytest.mark.parametrize("marks", [*OLD_TIMES, {"version": "3.5.0"}, {}])
def test_dates_in_the_usual_calendar_stay(marks):
    rows = {"day": [date(1, 1, 1)], "time": [datetime(1900, 1, 1)]}
    assert table_of(saved(rows, marks)).to_pydict() == rows


@pytest.mark.parametrize("marks", OLD_DATES + OLD_TIMES)
def test_old_times_are_refused_as_their_zone_is_unknown(marks):
    path = saved({"id": [1], "time": [datetime(1899, 12, 31)]}, marks)
    with pytest.raises(bt.DataError, match=r'x.parquet: column "time" has times before 1900'):
        table_of(path)
    assert len(table_of(path, ["id"])) == 1


def test_old_times_in_utc_are_those_that_spark_shows():
    stored = pa.array([(julian(date(1, 1, 1)) * 86400 + 5) * 10**6], pa.timestamp("us"))
    path = saved({"time": stored}, OLD_DATES[1] | {"timeZone": "UTC"}, as_int96=False)
    assert source_rows(path) == [{"time": datetime(1, 1, 1, 0, 0, 5)}]
