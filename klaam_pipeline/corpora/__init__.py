"""Read corpus files into segments. Each format has one module.

A format's module has two functions. `find(source)` returns the files of its format, and `read(source)`
yields a Segment or a Rejection for every row of those files.
"""
