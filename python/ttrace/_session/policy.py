"""What a traced block does about failures and slow ranks."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Policy:
    """The `on_error` and `timeout` arguments of `trace`."""

    continues: bool = False
    timeout: float = 300.0


DEFAULT_POLICY = Policy()
