"""Tabular data: reading cells, parsing them, and encoding columns as features.

    source, file_sources            the `data` section, and the steps of loading
    csv_reader, header, frames      a file or a DataFrame -> `table.Table`, whose cells are text
    numbers, dates, categories      cells -> values
    roles, labels                   which columns are features, and whether labels are classes
    columns, continuous             the column types: values -> features
    encoder, features               the schema that a run stores, and the feature matrix
    format_1                        the columns of runs of format 1

Polars is slow to import. The modules that every command loads (the sources and the stored schema) import the others
inside their functions.
"""
