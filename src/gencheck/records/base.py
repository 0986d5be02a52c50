"""The base of everything that is saved."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # Building validators on first use keeps start-up short for commands that need few of them.
    model_config = ConfigDict(defer_build=True)
