from armalloc.planning._trace import Column

def first_fit(
    lower: Column, upper: Column, size: Column, alignment: Column, order: Column, offsets: Column
) -> None: ...
