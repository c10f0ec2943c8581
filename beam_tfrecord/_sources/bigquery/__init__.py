"""BigQuery as an input, through its Storage Read API."""
