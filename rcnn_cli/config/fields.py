"""The pieces that config keys are declared with."""

from typing import Annotated

from msgspec import Meta, Struct


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A group of keys, each declared with its type, its range, what it is `about` and its default."""


def about(description: str) -> Meta:
    return Meta(description=description)


Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
MOST_PIXELS = 16384
Pixels = Annotated[int, Meta(ge=1, le=MOST_PIXELS)]
Channels = Annotated[int, Meta(ge=1, le=16384)]
Images = Annotated[int, Meta(ge=1, le=4096)]
Few = Annotated[int, Meta(ge=1, le=256)]
FewOrNone = Annotated[int, Meta(ge=0, le=256)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Overlap = Annotated[float, Meta(gt=0, le=1)]
Positives = Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=64)]
