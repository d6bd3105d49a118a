"""From a file or a frame to a typed table. `study.join` is the way in, and gives a graph with its `table.Table`.

    reading     a file as a `sheet.Sheet` of untyped columns: `delimited`, `workbook`, `packages` or `typed`
    cells       a column as numbers, dates or levels, by `column_text` and the `*_cells` modules
    nodes       the nodes' values, under the clauses of the `data` statement
    joining     the checks that a graph can be learned from them

`periods`, `adoption`, `lagged` and `series` serve tables with a time. `whole` reads every column when there is no
model, and `starter` writes one from that.
"""
