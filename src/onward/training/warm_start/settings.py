"""One source of first weights."""

from pydantic import Field

from onward.training.setting_types import Section


class InitSettings(Section):
    source: str = Field(alias="from")
