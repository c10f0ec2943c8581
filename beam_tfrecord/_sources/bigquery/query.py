"""Runs a query into a temporary table, since the Storage Read API reads only tables."""

import logging
from contextlib import closing
from dataclasses import dataclass

from beam_tfrecord._errors import FileError, OptionError
from beam_tfrecord._files.staging import new_token

from .service import Service, TableName, dataset_name, explaining
from .sql import quoted

_LOG = logging.getLogger("beam_tfrecord")
# If a job fails while it reads, nothing deletes its table, so the table expires. A day is longer
# than a read session, which lasts six hours.
_EXPIRY = "expiration_timestamp = TIMESTAMP_ADD(CURRENT_TIMESTAMP(), INTERVAL 1 DAY)"


@dataclass(frozen=True)
class QueryResult:
    """The temporary table that holds a query's result."""

    service: Service
    table: TableName
    owns_dataset: bool

    @classmethod
    def of(cls, service: Service, query: str, temp_dataset: str | None) -> "QueryResult":
        """Runs a query into a new table in `temp_dataset`.

        Without `temp_dataset`, it makes a dataset in the location of the query's own tables.
        """
        name, payer = f"beam_tfrecord_{new_token()}", service.payer()
        project, dataset = (None, name) if temp_dataset is None else dataset_name(temp_dataset)
        result = cls(service, TableName(project or payer, dataset, name), temp_dataset is None)
        with explaining("The query", "run it"), closing(service.query_client()) as client:
            from google.cloud import bigquery

            # Refuse a script: all its statements would run, and the table would hold only the
            # result of the first.
            trial = client.query(query, bigquery.QueryJobConfig(dry_run=True))
            if trial.statement_type not in ("SELECT", None):
                raise OptionError(
                    f"query must be one SELECT statement, and BigQuery takes it for "
                    f"{trial.statement_type}.\nRun the others first, and read the table they make."
                )
            try:
                if result.owns_dataset:
                    new_dataset = bigquery.Dataset(bigquery.DatasetReference(payer, dataset))
                    new_dataset.location = trial.location
                    client.create_dataset(new_dataset)
                target = ".".join(quoted(str(part), "`") for part in result.table)
                statement = f"CREATE TABLE {target} OPTIONS ({_EXPIRY}) AS\n{query}"
                client.query(statement, location=trial.location).result()
            except BaseException:
                result.delete()
                raise
        return result

    def delete(self) -> None:
        """Deletes the table, and any dataset that was made for it. A failure is only logged."""
        try:
            with (
                explaining(self.table, "delete it"),
                closing(self.service.query_client()) as client,
            ):
                from google.cloud import bigquery

                dataset = bigquery.DatasetReference(self.table.project, self.table.dataset)
                if self.owns_dataset:
                    client.delete_dataset(dataset, delete_contents=True, not_found_ok=True)
                else:
                    client.delete_table(dataset.table(self.table.table), not_found_ok=True)
        except FileError as error:
            _LOG.warning("%s The table expires after a day.", str(error).partition("\n")[0])
