from typing import Any

def pool_small(
    values: object,
    fill: object,
    axis: object,
    plan: object,
    reducer: object,
    keys: object = None,
    key_reducer: object = "sum",
    renormalize: bool = False,
) -> Any: ...
