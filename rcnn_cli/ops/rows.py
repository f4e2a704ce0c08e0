"""Running a head on a padded list of RoIs."""

from collections.abc import Callable

from torch import Tensor


def on_every_row(head: Callable[..., Tensor], valid: Tensor, *inputs: Tensor) -> Tensor:
    """Apply `head` to every RoI of `inputs` [B, R, ...], padding included, and return [B, R, ...].

    The output is unspecified where `valid` [B, R] is False.
    """
    found = head(*(rows.flatten(0, 1) for rows in inputs))
    return found.view(*valid.shape, *found.shape[1:])


def on_valid_rows(head: Callable[..., Tensor], valid: Tensor, *inputs: Tensor) -> Tensor:
    """Like `on_every_row`, but skip the padding. Shapes then depend on the data, which costs nothing on a CPU."""
    if valid.all():
        return on_every_row(head, valid, *inputs)
    needed = valid.flatten().clone()
    needed[0] = True  # so that every weight has a gradient
    places = needed.nonzero()[:, 0]
    found = head(*(rows.flatten(0, 1).index_select(0, places) for rows in inputs))
    padded = found.new_zeros(len(needed), *found.shape[1:]).index_copy(0, places, found)
    return padded.view(*valid.shape, *found.shape[1:])
