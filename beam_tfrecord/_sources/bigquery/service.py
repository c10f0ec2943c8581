"""Parses BigQuery's table names, makes Google's clients, and explains their errors."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._errors import FileError, OptionError, first_line

SCHEME = "bq://"

# Only the project's name may hold a dot or a colon, as in example.com:project.
_TABLE = re.compile(r"(?:([^/]+)[.:])?([^/.:]+)\.([^/.:]+)")
_DATASET = re.compile(r"(?:([^/]+)[.:])?([^/.:]+)")
_EMULATOR_VARIABLE = "BIGQUERY_EMULATOR_HOST"
_CHECK_SQL = "Check the names and the SQL. A view must be read by a query."
_ADVICE = {
    401: "Set up Google's default credentials.",
    403: "Check the account's roles, and the project that pays (project). If some columns are "
    "protected, name the others in columns.",
    404: "Check the names.",
}


class TableName(NamedTuple):
    project: str | None  # None means the project that pays
    dataset: str
    table: str

    @classmethod
    def of(cls, text: object) -> "TableName":
        """Splits a table's name into its parts. Whether they are valid is left to BigQuery."""
        if not (found := _TABLE.fullmatch(_bare(text).removeprefix(SCHEME))):
            raise OptionError(f"A BigQuery table is named project.dataset.table, not {text!r}.")
        return cls(*found.groups())

    def __str__(self) -> str:
        return SCHEME + ".".join(filter(None, self))


def dataset_name(text: object) -> tuple[str | None, str]:
    """Returns a dataset's project, if the text names one, and its own name."""
    if not (found := _DATASET.fullmatch(_bare(text))):
        raise OptionError(f"temp_dataset must be dataset or project.dataset, not {text!r}.")
    return found[1], found[2]


def paid_by(path: str, project: str | None) -> str:
    """Adds a pipeline's project to a `bq://` path, as the project that pays.

    The setting goes first, so that any `project` which the path already has overrides it.
    """
    if not (project and path.startswith(SCHEME)):
        return path
    name, _, settings = path.partition("?")
    return f"{name}?project={quote(project)}&{settings}".rstrip("&")


def _bare(text: object) -> str:
    """Strips the spaces and backticks that come along when a name is copied from a query."""
    return text.strip().strip("`") if isinstance(text, str) else ""


@dataclass(frozen=True)
class Service:
    """Where BigQuery is, and who pays for it."""

    project: str | None = None
    endpoint: str | None = None  # an address to reach by plain gRPC, without credentials

    def payer(self, table: TableName | None = None) -> str:
        """Returns the project that pays: this service's, or else the table's."""
        project = self.project or (table and table.project)
        if not project:
            raise OptionError(
                f"{table or 'The query'} has no project to run in.\n"
                "Pass project, or the pipeline's --project."
            )
        return project

    @contextmanager
    def reader(self) -> Iterator[Any]:
        """Yields a client of the Storage Read API. Use it inside `explaining`."""
        import grpc
        from google.cloud.bigquery_storage_v1.services import big_query_read as service

        if self.endpoint is None:
            client = service.BigQueryReadClient(credentials=workarounds.google_credentials())
        else:
            channel = grpc.insecure_channel(
                self.endpoint, [("grpc.max_receive_message_length", -1)]
            )
            transport = service.transports.BigQueryReadGrpcTransport(channel=channel)
            client = service.BigQueryReadClient(transport=transport)
        with client:
            yield client

    def query_client(self) -> Any:
        """Returns a client of the REST API. Use it inside `explaining`."""
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import bigquery

        if self.endpoint is None:
            return bigquery.Client(self.payer(), workarounds.google_credentials())
        if not os.environ.get(_EMULATOR_VARIABLE):  # The query would be sent to Google.
            raise OptionError(
                "A query goes to the REST API, which endpoint does not cover.\n"
                f"Set {_EMULATOR_VARIABLE} to the emulator's address for that."
            )
        return bigquery.Client(self.payer(), AnonymousCredentials())


@contextmanager
def explaining(subject: object, action: str, if_refused: str = _CHECK_SQL) -> Iterator[None]:
    """Turns the errors of Google's clients in the block into ours."""
    try:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
        from google.cloud import bigquery_storage_v1  # noqa: F401
    except ImportError:
        raise FileError(
            f"{subject}: BigQuery needs Google's clients.\nRun: pip install 'beam-tfrecord[gcp]'"
        ) from None
    try:
        yield
    except (GoogleAPIError, GoogleAuthError) as error:
        status = 401 if isinstance(error, GoogleAuthError) else getattr(error, "code", None) or 0
        # An error of the REST API starts with the request's URL.
        cause = re.sub(
            r"^\d+ ([A-Z]+ http\S+ )?", "", first_line(getattr(error, "cause", None) or error)
        )
        otherwise = "Check that it can be reached, and run the job again."
        advice = if_refused if status == 400 else _ADVICE.get(status, otherwise)
        raise FileError(f"{subject}: cannot {action}: {cause}.\n{advice}") from error
