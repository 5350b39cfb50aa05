def events(row, field="state"):
    """The row's history, with the library's own events cut down to a word such as "after"."""
    names = (entry.event for entry in getattr(row, f"{field}_machine").history())
    return [name.split(".")[1] if name.startswith("statekit.") else name for name in names]


def fresh(row):
    return type(row)._base_manager.using(row._state.db).get(pk=row.pk)
