"""How a run reports and saves."""

from typing import Annotated

import pydantic

from jaxrl.core.settings import Count, Settings, Weight


class RunSettings(Settings):
    """The `[run]` table. Nothing in it changes what is learned."""

    reports: Count = 100
    checkpoint_seconds: Weight = 30.0
    reuse: Annotated[str, pydantic.BeforeValidator(str)] | None = None
