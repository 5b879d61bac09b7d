"""The base class of every group of settings. The typed fields are the only config schema."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """An immutable group of settings. Unknown keys are rejected, so that a misspelt key is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
