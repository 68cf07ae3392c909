"""Read measurements, inputs and reference solutions from files and in-memory tables.

`source.DataSource` describes the data, `load.load_columns` loads their columns in any format, and
`read.DataReader` converts those to points and values.
"""
