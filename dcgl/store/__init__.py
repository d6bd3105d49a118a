"""Saved fits and the cache. The store of fitted factors in memory is another thing: `dcgl.estimation.store`.

`saving` is the way in. `schema` declares what a fit's file holds, `objects` writes and reads by it, and `archive` is
the file itself. `origin` ties a fit to its model and table, and `detached` answers without the table. `cache` is the
folder, in which `reruns` keeps whole reports by `codec`.
"""
