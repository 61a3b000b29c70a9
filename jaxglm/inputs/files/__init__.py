"""CSV, TSV and Parquet files as tables."""
